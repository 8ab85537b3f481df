"""Escape codes in users' text are spelt out on the way to a terminal, and kept in JSON and files."""

import io
import json
import logging
import sys

import pytest
from tqdm import tqdm

from shardwise import (
    progress,
)
from shardwise.cli import main
from shardwise.errors import ReportedError
from shardwise.terminal import guarded_streams

TITLE, SPELT = "\x1b]0;owned\x07", "\\x1b]0;owned"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def attach(monkeypatch):
    """Puts both standard streams on one terminal."""

    def call():
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
        monkeypatch.setattr(sys, "stdout", screen := Terminal())
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    return call


@pytest.mark.parametrize(
    "words",
    [
        ["generate", "MODEL", TITLE, "b", "--max-new-tokens", "1"],
        ["eval", "MODEL", "--data", "ROWS", "--data", "OTHER"],
        ["data", "ROWS", "--model", "MODEL"],
        ["generate", "MODEL", f"--{TITLE}"],
    ],
)
def test_commands_spell_out_prompts_names_and_usage_errors(attach, checkpoint, tmp_path, words):
    paths = {"MODEL": checkpoint("gpt2"), "ROWS": tmp_path / f"{TITLE}.jsonl", "OTHER": tmp_path / "other.jsonl"}
    for name in ("ROWS", "OTHER"):
        paths[name].write_text(json.dumps({"text": f"{name} {TITLE}"}))
    screen = attach()
    main.run([str(paths.get(word, word)) for word in words])
    assert SPELT in screen.getvalue() and "\x1b]" not in screen.getvalue() and "\x07" not in screen.getvalue()


def test_pipes_and_json_keep_the_true_text(command, attach, checkpoint):
    words = ["generate", str(checkpoint("gpt2")), TITLE, "b", "--max-new-tokens", "1"]
    assert f">>> {TITLE}" in command(*words)[1]
    screen = attach()
    main.run([*words, "--json"])
    assert json.dumps(TITLE) in screen.getvalue()


def test_whatever_is_printed_is_spelt_out_but_bars_and_styles_work(attach, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "shardwise")
    screen = attach()
    monkeypatch.setattr(progress, "_CONSOLE", progress.Console())
    with guarded_streams():
        with progress.progress(f"[/x]{{0}}{TITLE}", 2) as advance:
            advance(1, TITLE)
            print(TITLE, file=sys.stderr)
        print("\r", TITLE)
        list(tqdm(range(1), position=1))
    shown = screen.getvalue()
    assert "\x1b]" not in shown and "[/x]{0}\\x1b]" in shown and f"\\r {SPELT}" in shown
    assert "\x1b[?25l" in shown and "\x1b[A" in shown and "\\x1b[" not in shown


def test_a_crash_is_spelt_out(attach, monkeypatch):
    def crash(_):
        raise RuntimeError(TITLE)

    monkeypatch.setattr(main, "run", crash)
    screen = attach()
    with pytest.raises(SystemExit, match="1"):
        main.main()
    assert f"RuntimeError: {SPELT}" in screen.getvalue()
    assert SPELT in str(ReportedError(f"Rank 1 failed with {TITLE}"))


def test_notes_in_python_are_spelt_out_with_any_handler_or_none(attach, caplog, monkeypatch):
    logger, screen = logging.getLogger("shardwise.data"), attach()
    logger.warning("%s", TITLE)
    assert caplog.messages == [f"{SPELT}\\x07"] and not screen.getvalue()
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        logger.warning("%s", TITLE)
    assert screen.getvalue() == f"{SPELT}\\x07\n"
