"""Old checkpoints go, even after a kill, and one that will not go ends no run."""

import errno
import os
from pathlib import Path

import psutil
import pytest

import shardwise
from shardwise.machine import atomic
from tests.support import oracle

pytestmark = pytest.mark.shallow


@pytest.fixture
def job(checkpoint, tmp_path):
    saving = {"output_dir": tmp_path / "run", "save_steps": 1, "save_total_limit": 1}
    return oracle.SGD | saving | {"model": checkpoint("gpt2"), "data": [{"text": "Some words"}]}


def kept(job):
    return sorted(path.name for path in (job["output_dir"] / "checkpoints").iterdir())


def test_resuming_prunes_what_a_kill_left(job, monkeypatch):
    def killed(path, remove=atomic.remove):
        if path.name == "step-000001" and path.exists():
            raise SystemExit
        remove(path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(atomic, "remove", killed)
        shardwise.train(**job)
    assert kept(job) == ["step-000001", "step-000002"]
    shardwise.train(**job, resume=True)
    assert kept(job) == ["step-000002"]


@pytest.mark.parametrize("operation", ["rename", "rmdir"])
def test_a_checkpoint_that_will_not_go_is_removed_later(job, monkeypatch, caplog, operation):
    busy, real = [True], getattr(os, operation)

    def refusing(path, *others, **options):
        if busy and "step-000001" in Path(path).name and "partial" not in Path(path).name:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(path, *others, **options)

    monkeypatch.setattr(os, operation, refusing)
    shardwise.train(**job | {"max_steps": 3}, callbacks=[lambda line: line["step"] == 3 and busy.clear()])
    assert kept(job) == ["step-000003"] and "step-000001 cannot be" in caplog.text


@pytest.mark.parametrize("kind", [{}, {"lora_rank": 2}, {"device_map": {"": "disk"}}])
def test_no_checkpoint_is_open_when_it_is_pruned(job, monkeypatch, kind):
    job |= kind | {"optimizer": "adamw"}
    shardwise.train(**job | {"max_steps": 1})
    held = {}

    def watched(path, remove=atomic.remove):
        if path.name.startswith("step-") and path.exists():
            held[path.name] = [file.path for file in psutil.Process().open_files() if str(path) in file.path]
        remove(path)

    monkeypatch.setattr(atomic, "remove", watched)
    shardwise.train(**job | {"max_steps": 3}, resume=True)
    assert held == {"step-000001": [], "step-000002": []}
