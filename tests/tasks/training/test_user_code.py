"""Whatever a callback or a reward does, the run goes on or stops with the cause and a checkpoint."""

import os
import sys

import numpy as np
import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.machine.signals import StopAtOnce
from shardwise.machine.user_code import UserCodeFailed, user_code
from shardwise.tasks.training.metrics import MetricsLog
from shardwise.tasks.training.objectives.rewards import Rewards
from tests.tasks.training.objectives.jobs import job

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


class UnspeakableError(Exception):
    def __str__(self):
        raise RuntimeError


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("result", "ends"),
    [
        *((each, True) for each in (True, np.True_, torch.tensor(2) > 1)),
        *((each, False) for each in (False, None, 1, 80, "stop", [True], np.ones(3), torch.tensor(1))),
    ],
)
def test_only_a_true_boolean_ends_a_run(result, ends):
    journal = MetricsLog(callbacks=[lambda _: result])
    journal.record({"step": 1})
    assert (journal.wants_end, journal.failure) == (ends, None)


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        (lambda _: sys.exit(0), "raised SystemExit: 0"),
        (lambda _: fail(UnspeakableError()), "raised UnspeakableError"),
        (lambda line: (each for each in line), "gave a generator"),
    ],
)
def test_a_callback_that_fails_is_named(callback, cause):
    journal = MetricsLog(callbacks=[callback])
    journal.record({"step": 1})
    assert cause in str(journal.failure)


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda: sys.exit(), "raised SystemExit"),
        (lambda: (1 / each for each in (1, 0)), "raised ZeroDivisionError"),
        (lambda: (len(each) for each in (1, 0)), "raised TypeError"),
        (lambda: [1e308, -1e308], "not finite in float32"),
        (lambda: [10**400, 0], "raised OverflowError"),
        (lambda: iter(range(3)), "a list of 2 numbers"),
    ],
)
def test_a_reward_that_fails_is_named(reward, cause):
    with pytest.raises(UserCodeFailed, match=cause):
        Rewards([reward], "--reward-funcs", [])([({}, "a", [1]), ({}, "b", [2])])


def test_the_users_line_is_named_when_a_library_raises():
    with pytest.raises(ShardwiseError, match=r"\(test_user_code.py, line \d+\)"), user_code("the reward"):
        torch.nn.Dropout(2)


def test_a_reward_file_that_exits_is_refused(tmp_path):
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(ShardwiseError, match=r"cannot be loaded: it raised SystemExit: 0 \(script.py, line 2\)"):
        Rewards([f"{tmp_path}/script.py:score"], "--reward-funcs", [])


def test_a_callback_leaves_the_gradient_mode_and_working_folder_as_they_were(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MetricsLog(callbacks=[lambda _: os.chdir(".."), lambda _: torch.set_grad_enabled(False)]).record({})
    assert torch.is_grad_enabled() and tmp_path.samefile(".")


def test_a_second_interrupt_does_not_wait_for_a_checkpoint():
    with pytest.raises(StopAtOnce):
        MetricsLog(callbacks=[lambda _: fail(StopAtOnce())]).record({})


def test_an_interrupt_that_a_callback_raises_is_saved_first(checkpoint, tmp_path):
    settings = job("dpo", checkpoint("gpt2"), tmp_path, eval_data=())
    with pytest.raises(ShardwiseError, match=r"after step 1, which is saved: .* raised KeyboardInterrupt"):
        shardwise.train(**settings, output_dir=tmp_path, callbacks=[lambda _: fail(KeyboardInterrupt())])
    assert (tmp_path / "checkpoints/step-000001").is_dir()


def exits_on_the_second_rank(completions):
    return sys.exit() if os.environ["RANK"] == "1" else list(map(len, completions))


def test_a_reward_that_exits_on_one_rank_stops_all_with_a_checkpoint(two, checkpoint, tmp_path):
    settings = job("grpo", checkpoint("gpt2"), tmp_path, reward_funcs=exits_on_the_second_rank, beta=0)
    with pytest.raises(ShardwiseError, match=r"which is saved: .* raised SystemExit"):
        two(shardwise.train, **settings, output_dir=tmp_path)
    assert (tmp_path / "checkpoints/step-000000").is_dir()


def test_a_run_whose_completions_are_all_unscored_counts_them(checkpoint, tmp_path):
    settings = job("grpo", checkpoint("gpt2"), tmp_path, beta=0, max_steps=1)
    settings["reward_funcs"] = lambda completions: [None] * len(completions)
    step, evaluation = shardwise.train(**settings, output_dir=tmp_path).metrics
    assert (step["unscored"], step["grad_norm"], evaluation["eval_unscored"]) == (9, 0, 6)
    assert "reward" not in step and "eval_loss" not in evaluation


def test_progress_shows_the_reward(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("shardwise.progress._SECONDS_BETWEEN_LINES", 0)
    caplog.set_level("INFO", "shardwise")
    settings = job("grpo", checkpoint("gpt2"), tmp_path, beta=0, max_steps=1, eval_data=())
    (step,) = shardwise.train(**settings, output_dir=tmp_path).metrics
    assert f"reward {step['reward']:.3f}" in caplog.text
