import shutil

import pytest

import shardwise
from tests.support import models, oracle
from tests.tasks.training.test_runs import job  # noqa: F401


@pytest.fixture
def worsening(job, tmp_path):  # noqa: F811
    (tmp_path / "unlike.txt").write_text("QWERTZ ASDFGH")
    evaluation = {"eval_data": tmp_path / "unlike.txt", "eval_steps": 1, "eval_on_start": True}
    return job | evaluation | {"load_best_model_at_end": True, "learning_rate": 3, "max_steps": 3}


def test_the_best_step_follows_a_run_into_a_new_folder_or_its_loss_is_noted(worsening, tmp_path, caplog):
    first = shardwise.train(**worsening)
    assert "No trained step is better than the start" in caplog.text
    best, *_, last = sorted((first.output_dir / "checkpoints").iterdir())
    more = worsening | {"max_steps": 4, "resume_from_checkpoint": last}
    second = shardwise.train(**more | {"output_dir": tmp_path / "second"})
    oracle.assert_same_weights(*(models.reference(run.output_dir / "model").state_dict() for run in (first, second)))
    shutil.rmtree(best)
    shardwise.train(**more | {"output_dir": tmp_path / "third"})
    assert "had the best evaluation, and its checkpoint is gone" in caplog.text


def test_a_checkpoint_that_does_not_exist_is_not_called_damaged(job, tmp_path):  # noqa: F811
    with pytest.raises(shardwise.ShardwiseError, match=r"There is no checkpoint .*step-3"):
        shardwise.train(**job, resume_from_checkpoint=tmp_path / "step-3")
