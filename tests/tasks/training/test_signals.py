"""A lost terminal loses no work."""

import json
import os
import signal
import time
from functools import partial

import pytest

from shardwise.tasks.training.metrics import read_metrics
from tests.support.processes import started


def on_a_terminal():
    """The tests themselves may be running under nohup."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def hung_up(folder, scratch, processes, prepare):
    (scratch / "rows.jsonl").write_text(json.dumps({"text": "Some words"}))
    job = ["--model", folder, "--data", scratch / "rows.jsonl", "--output-dir", scratch / "run", "--max-steps", 30]
    with started("train", *job, "--processes", processes, "--device", "cpu", prepare=prepare) as process:
        while not read_metrics(scratch / "run/metrics.jsonl") and process.is_alive():
            time.sleep(0.005)
        process.send_signal(signal.SIGHUP)
        return process.wait()


def test_a_hang_up_saves(checkpoint, tmp_path):
    done = hung_up(checkpoint("gpt2"), tmp_path, 1, on_a_terminal)
    assert (done.status, "which is saved" in done.errors) == (1, True)
    assert len(list(tmp_path.glob("run/checkpoints/step-*/checkpoint.json"))) == 1


@pytest.mark.parametrize("processes", [1, 2])
def test_under_nohup_the_run_goes_on(checkpoint, tmp_path, processes):
    assert hung_up(checkpoint("gpt2"), tmp_path, processes, nohup).status == 0
    assert len(read_metrics(tmp_path / "run/metrics.jsonl")) == 30


def reader_gone(descriptor=2):
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, descriptor)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_closed_standard_error_costs_nothing(checkpoint, tmp_path, processes):
    (tmp_path / "a.txt").write_text("Some words")
    job = ["--model", checkpoint("gpt2"), "--data", tmp_path / "a.txt", "--output-dir", tmp_path / "run"]
    with started("train", *job, "--processes", processes, "--device", "cpu", prepare=reader_gone) as process:
        done = process.wait()
    assert (done.status, "Trained to step 1" in done.output) == (0, True)
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_ranks_end_quietly_when_the_reader_of_standard_output_leaves(checkpoint):
    job = [checkpoint("gpt2"), "a", "b", "--max-new-tokens", 1, "--processes", 2, "--device", "cpu"]
    with started("generate", *job, prepare=partial(reader_gone, 1)) as process:
        done = process.wait()
    assert (done.status, "failed" in done.errors) == (0, False)
