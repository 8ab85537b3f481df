"""Under FSDP2 each rank saves its own rows."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.formats import checkpoint as checkpoint_files
from tests.layouts.training.test_distributed import assert_same_run
from tests.support import models, oracle

pytestmark = pytest.mark.shallow


@pytest.fixture
def job(checkpoint):
    rows = oracle.uneven_examples(False, (5, 40, 9, 23, 3, 31))
    return oracle.SGD | {
        "model": checkpoint("llama"),
        "data": rows,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "max_steps": 4,
        "save_steps": 2,
        "device": "cpu",
    }


def test_the_parts_of_three_ranks_open_as_a_model_and_resume_on_one_and_on_two(three, two, job, tmp_path):
    whole = three(shardwise.train, **job, strategy="fsdp", output_dir=tmp_path / "three")
    middle, last = sorted((whole.output_dir / "checkpoints").iterdir())
    assert len(list(middle.glob("*.rows"))) == 6 and not list(middle.glob("*.safetensors"))
    assert json.loads((middle / "checkpoint.json").read_text())["format_version"] == 3
    for options in ({}, {"device_map": {"": "disk"}}):
        oracle.assert_scores_alike(shardwise.load(last, **options), models.reference(whole.output_dir / "model"))
    assert_same_run(shardwise.train(**job, resume_from_checkpoint=middle, output_dir=tmp_path / "one"), whole, 2e-4)
    assert_same_run(
        two(shardwise.train, **job, strategy="fsdp", resume_from_checkpoint=middle, output_dir=tmp_path / "two"),
        whole,
        2e-4,
    )
    part = next(last.glob("weights-00002*"))
    for content, cause in (
        (part.read_bytes()[:-50], "truncated"),
        (next(last.glob("weights-00001*")).read_bytes(), "another name"),
        ((middle / part.name).read_bytes(), "another checkpoint"),
    ):
        part.unlink()
        part.write_bytes(content)
        with pytest.raises(ShardwiseError, match=f"{part.name} .*{cause}"):
            shardwise.load(last)
    part.unlink()
    with pytest.raises(ShardwiseError, match="lacks weights-00002-of-00003"):
        shardwise.load(last)


def unshared(**options):
    exists = Path.exists
    with mock.patch.object(
        Path,
        "exists",
        lambda path, **kind: exists(path, **kind) and not (path.name == "config.json" and ".partial" in str(path)),
    ):
        return shardwise.train(**options)


def test_without_a_shared_folder_the_first_rank_writes_everything(two, job, tmp_path):
    run = two(unshared, **job, strategy="fsdp", output_dir=tmp_path)
    oracle.assert_same_weights(
        *(models.reference(run.output_dir / name).state_dict() for name in ("checkpoints/step-000004", "model")), 0
    )


class KillsInTheSecondSave:
    """A callback. Unpickling it in a worker sets the trap."""

    def __init__(self, rank):
        self.rank = rank

    def __call__(self, line):
        return False

    def __setstate__(self, state):
        write = checkpoint_files.write_safetensors

        def dying(path, tensors, **metadata):
            write(path, tensors, **metadata)
            if "step-000004" in str(path) and path.name.startswith(f"weights-{state['rank'] + 1:05}"):
                os.kill(os.getpid(), signal.SIGKILL)

        checkpoint_files.write_safetensors = dying


@pytest.mark.parametrize(("size", "rank"), [(2, 1), *(pytest.param(3, at, marks=pytest.mark.slow) for at in range(3))])
def test_a_rank_that_is_killed_in_a_save_loses_only_that_checkpoint(job, tmp_path, size, rank):
    with pytest.raises(Exception, match="SIGKILL"):
        shardwise.train(
            **job, strategy="fsdp", processes=size, callbacks=[KillsInTheSecondSave(rank)], output_dir=tmp_path / "run"
        )
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step-*")] == ["step-000002"]
    resumed = shardwise.train(**job, resume=True, output_dir=tmp_path / "run")
    assert_same_run(resumed, shardwise.train(**job, output_dir=tmp_path / "whole"), 2e-4)
