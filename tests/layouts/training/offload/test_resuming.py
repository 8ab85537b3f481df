"""An offloaded run resumes exactly, and its checkpoints go to and from the other layouts."""

import json
import random
import signal
import time

import pytest
import yaml

import shardwise
from benchmarks.plans import PUBLISHED
from shardwise.tasks.training.metrics import read_metrics
from shardwise.weights.open_file import largest_open_file
from shardwise.weights.stores import WorkingFile
from tests.layouts.training.test_distributed import assert_same_run
from tests.support import models, oracle
from tests.support.processes import started

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]

ON_DISK = {"device_map": {"": "disk"}}


@pytest.fixture
def job(checkpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, oracle.uneven_examples(False))))
    return {
        "model": str(checkpoint("llama")),
        "data": str(tmp_path / "rows.jsonl"),
        "device": "cpu",
        "batch_size": 2,
        "learning_rate": 1e-3,
        "max_grad_norm": 0.3,
        "save_steps": 1,
    }


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_at_random_moments_resume_to_the_unbroken_weights(job, tmp_path, kills):
    job |= ON_DISK | {"max_steps": 6 * kills + 6, "output_dir": str(tmp_path / "run")}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    chance, metrics = random.Random(0), tmp_path / "run/metrics.jsonl"
    for _ in range(kills):
        done = len(read_metrics(metrics))
        with started("train", tmp_path / "job.yaml", "--resume") as process:
            while len(read_metrics(metrics)) < done + 2 and process.is_alive():
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.06))  # most of a step is its update and its save
            process.send_signal(signal.SIGKILL)
            assert process.wait().status == -signal.SIGKILL
    runs = shardwise.train(**job, resume=True), shardwise.train(**job | {"output_dir": tmp_path / "whole"})
    oracle.assert_same_weights(*(models.reference(run.output_dir / "model").state_dict() for run in runs), 0)
    assert sorted(path.name for path in runs[0].output_dir.iterdir()) == sorted(
        path.name for path in runs[1].output_dir.iterdir()
    )


def test_a_checkpoint_goes_both_ways_between_this_layout_the_resident_one_and_fsdp(two, job, tmp_path):
    job |= {"lr_scheduler_type": "constant", "output_dir": tmp_path / "run", "resume": True}
    for step, layout in enumerate([ON_DISK, {}, ON_DISK, {"strategy": "fsdp"}, ON_DISK], 1):
        run = (
            two(shardwise.train, **job, **layout, max_steps=step)
            if "strategy" in layout
            else shardwise.train(**job, **layout, max_steps=step)
        )
    assert_same_run(run, shardwise.train(**job | {"output_dir": tmp_path / "whole"}, max_steps=5), 1e-4)


def test_too_little_disk_is_refused_before_training(job, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(shardwise.ShardwiseError, match="free"):
        shardwise.train(**job, **ON_DISK, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "card", "host"), [("gpt-j-6b", "1x16GiB", "cpu=32GiB"), ("gpt-neox-20b", "1x24GiB", "cpu=64GiB")]
)
def test_the_large_models_fit_on_one_card(tmp_path, name, card, host):
    PUBLISHED[f"EleutherAI/{name}"].save_pretrained(tmp_path)
    plan = shardwise.plan(tmp_path, task="train", max_length=2048, hardware=card, max_memory=host)
    assert plan.fits and plan.settings.offloading and plan.disk.working_bytes


def test_a_closed_working_file_is_not_taken_for_the_weights(tmp_path):
    working = WorkingFile(tmp_path, 4096, 4096)
    working.close()
    assert largest_open_file() != working.descriptor
