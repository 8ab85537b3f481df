import fcntl
import json
import os
import re
import shutil
from pathlib import Path

import pytest

import shardwise
from tests.support import models, oracle

pytestmark = pytest.mark.shallow


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    shardwise.train(model=checkpoint("gpt2"), data=[{"text": "words"}], output_dir=folder, lora_rank=2, **oracle.SGD)
    return folder


def test_every_route_reports_the_same_rounding(run, command, tmp_path):
    reports = [
        re.findall(r"\d+% of the adapter's own update", command("export", model, tmp_path / name, *flags)[2])
        for model, name in ((run / "adapter", "a"), (run, "b"), (run / "model", "c"))
        for flags in [("--save-dtype", "bfloat16")]
    ]
    assert len(reports[0]) == 1 and reports[0] == reports[1] == reports[2]
    assert re.search(r"to 4 bits .* own update", command("export", run, tmp_path / "d", "--load-in-4bit")[2])


def test_rounding_is_reported_without_an_adapter_unless_it_loses_nothing(checkpoint, command, tmp_path):
    errors = command("export", checkpoint("gpt2"), tmp_path / "once", "--save-dtype", "bfloat16")[2]
    assert float(re.search(r"([\d.]+)% of their size", errors)[1]) == pytest.approx(0.17, abs=0.02)
    assert "Rounding" not in command("export", tmp_path / "once", tmp_path / "twice", "--save-dtype", "bfloat16")[2]


def test_an_export_that_was_killed_at_any_rename_can_be_run_again(checkpoint, command, tmp_path, monkeypatch):
    states, rename = [], Path.rename

    def copy_first(path, target):  # a kill leaves what is there at that moment, with no cleaning up
        states.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed-{len(states)}"))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_first)
        assert command("export", checkpoint("gpt2"), tmp_path / "whole")[0] == 0
    names = {path.name for path in (tmp_path / "whole").iterdir()}
    assert "config.json" in names and not any(name.startswith(".") for name in names)
    (states[2] / "notes.txt").write_text("mine")
    before = set(states[2].rglob("*"))
    assert command("export", checkpoint("gpt2"), states[2])[0] == 2 and set(states[2].rglob("*")) == before
    for state in (states[0], states[1], states[-1]):
        assert command("export", checkpoint("gpt2"), state)[0] == 0
        assert {path.name for path in state.iterdir()} == names


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_a_dry_run_refuses_what_the_export_would(checkpoint, command, tmp_path, dry_run):
    (tmp_path / "taken/unfinished").mkdir(parents=True)
    (tmp_path / "busy").mkdir()
    (tmp_path / "file").touch()
    before, lock = set(tmp_path.rglob("*")), os.open(tmp_path / "busy", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    for name, flags, message in (
        ("taken", [], "not an empty folder"),
        ("busy", [], "Another export"),
        ("file/out", [], "cannot be written"),
        ("out", ["--max-memory", "cpu=10MiB"], "Raise it with --max-memory cpu="),
    ):
        status, _, errors = command("export", checkpoint("gpt2"), tmp_path / name, *flags, *dry_run)
        assert status == 2 and message in errors
    os.close(lock)
    assert set(tmp_path.rglob("*")) == before


def test_the_budget_that_a_refusal_offers_is_planned_and_works(checkpoint, command, tmp_path):
    export = ("export", checkpoint("gpt2"), tmp_path / "out", "--max-memory")
    budget = re.search(r"--max-memory (cpu=(\d+)MiB)", command(*export, "cpu=10MiB")[2])
    plan = json.loads(command(*export, budget[1], "--dry-run", "--json")[1])
    assert plan["fits"] and plan["peak_bytes"]["cpu"] <= int(budget[2]) << 20 and not any(tmp_path.iterdir())
    assert command(*export, budget[1])[0] == 0
    oracle.assert_same_weights(
        *(models.reference(each).state_dict() for each in (tmp_path / "out", checkpoint("gpt2")))
    )
