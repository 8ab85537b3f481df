"""What other threads ask of shardwise leaves a run's dropout as it would be alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwise
from shardwise.runtime.trainer import Trainer
from tests.support import oracle

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


@pytest.mark.parametrize("other", ["train", "sample"])
def test_a_call_that_begins_during_a_step_changes_no_loss(checkpoint, tmp_path, monkeypatch, other):
    job = oracle.SGD | {"model": checkpoint("gpt2"), "data": [{"text": "Some words"}], "dropout": 0.5, "save_steps": 0}

    def losses(name):
        return [line["loss"] for line in shardwise.train(**job, output_dir=tmp_path / name).metrics]

    alone, model, started = losses("alone"), shardwise.load(job["model"]), []
    calls = {"train": lambda: losses("second"), "sample": lambda: model.generate("A", do_sample=True, max_new_tokens=1)}

    overlapping, ended = threading.Event(), threading.Event()

    def step(*arguments, real=Trainer.step):
        if not started:
            started.append(pool.submit(calls[other]))
            overlapping.wait(0.6)
        elif threading.current_thread() is not threading.main_thread():
            overlapping.set()
            ended.wait(30)
        return real(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    with ThreadPoolExecutor(1) as pool:
        first = losses("first")
        ended.set()
    assert first == alone and (started[0].result() == alone or other == "sample")
