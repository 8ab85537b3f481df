"""Full disks, closed streams and control characters."""

import io
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.cli.main import run
from shardwise.data.store import ExampleStore
from tests.support import models

pytestmark = pytest.mark.shallow

FULL = Path("/dev/full")
needs_full = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


@pytest.fixture
def broken(monkeypatch):
    """Replaces a standard stream with a full disk, or with a pipe that nobody reads."""
    streams = []

    def replace(name, how):
        if how == "closed":
            reader, writer = os.pipe()
            os.close(reader)
        streams.append(os.fdopen(writer, "w", buffering=1) if how == "closed" else FULL.open("w"))
        monkeypatch.setattr(sys, name, streams[-1])

    yield replace
    for stream in streams:
        with suppress(OSError):
            stream.close()


@needs_full
def test_a_full_disk_under_the_output_file_is_named(command, checkpoint):
    status, _, errors = command("generate", checkpoint("gpt2"), "a", "--max-new-tokens", 1, "--output", FULL)
    assert status == 2 and "/dev/full cannot be written" in errors


@needs_full
@pytest.mark.parametrize("arguments", [("generate", "a", "--max-new-tokens", "1"), ("plan", "--json")])
def test_a_full_disk_under_standard_output_is_named(checkpoint, capsys, broken, arguments):
    broken("stdout", "full")
    assert run([arguments[0], str(checkpoint("gpt2")), *arguments[1:]]) == 2
    assert "Standard output cannot be written" in capsys.readouterr().err


@needs_full
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("good", [0, 1])
def test_a_full_disk_for_the_tokens_or_their_index_is_named(checkpoint, tmp_path, monkeypatch, good):
    real, made = ExampleStore._temporary, []

    def temporary(store):
        made.append(real(store))
        if len(made) > good:
            with FULL.open("wb") as full:
                os.dup2(full.fileno(), made[-1].fileno())
        return made[-1]

    monkeypatch.setattr(ExampleStore, "_temporary", temporary)
    with pytest.raises(ShardwiseError, match="Free some space"):
        shardwise.train(
            model=checkpoint("gpt2"), data=[{"text": "abc"}] * 4, output_dir=tmp_path, validation_split_percentage=25
        )


def test_work_goes_on_without_standard_error(checkpoint, tmp_path, broken):
    broken("stderr", "closed")
    assert run(["generate", str(checkpoint("gpt2")), "a", "--max-new-tokens=1", f"--output={tmp_path}/out"]) == 0
    assert json.loads((tmp_path / "out").read_text())["prompt"] == "a"
    broken("stderr", "closed")
    assert run(["train"]) == 2


def test_only_standard_output_can_end_a_command_quietly(checkpoint, broken, monkeypatch):
    broken("stdout", "closed")
    assert run(["plan", str(checkpoint("gpt2")), "--json"]) == 0

    def fail(*arguments, **options):
        raise BrokenPipeError

    monkeypatch.setattr("shardwise.api.plan.forecast", fail)
    with pytest.raises(BrokenPipeError):
        run(["plan", "model"])


@pytest.mark.parametrize("options", [(), ("--skip-bad-rows",), ("--skip-bad-rows", "--json")])
def test_control_characters_in_keys_roles_and_file_names_are_spelt_out(command, checkpoint, tmp_path, options):
    path = tmp_path / "a\x1b[2J.jsonl"
    rows = [{"text": "a", "\x1b[3J": 1}, {"messages": [{"role": "\x1b[4J", "content": "a"}]}]
    path.write_text("\n".join(map(json.dumps, rows)))
    shown = "".join(command("data", path, "--model", checkpoint("gpt2"), *options)[1:])
    assert "\x1b" not in shown and "a\\x1b[2J" in shown and "\\x1b[4J" in shown


def test_piped_messages_lose_their_byte_order_mark_and_utf16_is_refused(command, tmp_path, monkeypatch):
    (models.save(models.build("gpt2"), tmp_path) / "chat_template.jinja").write_text("{{ messages[-1].content }}")

    def chat(codec):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hi\r\n".encode(codec)), "utf-8"))
        return command("chat", tmp_path, "--max-new-tokens", 1, "--json")

    assert json.loads(chat("utf-8-sig")[1])["message"] == "Hi"
    assert "UTF-16" in chat("utf-16-le")[2]
