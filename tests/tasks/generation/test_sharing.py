"""Threads and paused streams share one engine, whatever else is asked of the model meanwhile."""

import gc
import logging
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch

import shardwise
from shardwise import ShardwiseError, progress
from shardwise.api.planned_model import EnginePlanner
from shardwise.runtime.limits import BatchLimit
from tests.support import models, oracle
from tests.tasks.generation.test_defaults import tokens
from tests.tasks.generation.test_open_model import interrupted

pytestmark = pytest.mark.shallow

LONG = {"min_new_tokens": 24, "max_new_tokens": 24}
SAMPLED = LONG | {"do_sample": True, "seed": 3}


@pytest.fixture
def lm(checkpoint):
    return shardwise.load(checkpoint("llama"), device="cpu")


def test_threads_share_their_passes_and_leave_no_thread_behind(lm, checkpoint):
    searches = [LONG, SAMPLED, LONG | {"num_beams": 2}, LONG | {"repetition_penalty": 1.4}]
    prompts, before = [[5 + at] * (2 + 7 * at) for at in range(4)], threading.active_count()

    def until_all_have_called(*_):
        deadline = time.monotonic() + 60
        while len(lm._session.shared._calls) < 4 and not lm._session.stats.passes and time.monotonic() < deadline:
            time.sleep(0.001)

    step = lm._session.shared._step_or_wait
    with (
        patch.object(lm._session.shared, "_step_or_wait", lambda call: until_all_have_called() or step(call)),
        ThreadPoolExecutor(4) as pool,
    ):
        found = list(pool.map(lambda prompt, search: lm.generate([prompt], **search)[0], prompts, searches))
    model = models.reference(checkpoint("llama"))
    expected = [oracle.generate(model, prompt, **search) for prompt, search in zip(prompts, searches, strict=True)]
    oracle.assert_same_completions(found, expected)
    assert lm._session.stats.tokens == 4 * 24 and lm._session.stats.passes < 2 * 24
    assert threading.active_count() == before


def test_a_paused_stream_outlasts_scores_and_larger_calls(lm, checkpoint):
    model, expected = models.reference(checkpoint("llama")), lm.generate("Hi", **SAMPLED)[0][0].text
    stream = lm.stream("Hi", **SAMPLED)
    text = next(stream) + next(stream)
    oracle.assert_scores_alike(lm, model)
    text += next(stream)
    oracle.assert_generates_alike(lm, model, max_new_tokens=3, num_beams=2)
    oracle.assert_scores_alike(lm, model)
    assert text + "".join(stream) == expected


def test_a_call_that_does_not_fit_beside_a_stream_waits_for_it(lm, checkpoint, monkeypatch):
    expected = lm.generate("Hi", **SAMPLED)[0][0].text
    text = next(stream := lm.stream("Hi", **SAMPLED))
    monkeypatch.setattr(EnginePlanner, "fitting", lambda *_: None)
    oracle.assert_generates_alike(lm, models.reference(checkpoint("llama")), max_new_tokens=3)
    assert lm._session.stats.tokens == 9 and text + "".join(stream) == expected


def test_a_call_that_is_refused_leaves_a_stream_as_it_was(lm):
    expected = lm.generate("Hi", **SAMPLED)[0][0].text
    text = next(stream := lm.stream("Hi", **SAMPLED))
    with pytest.raises(ShardwiseError, match="Raise it with"):
        lm.generate("Hi", num_beams=10**9, max_new_tokens=50)
    assert text + "".join(stream) == expected


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("points", [5, pytest.param(300, marks=pytest.mark.slow)])
def test_ctrl_c_in_one_call_changes_no_other(lm, points):
    expected = lm.generate("Hi", **SAMPLED)[0][0].text

    def with_a_stream(point):
        text = next(stream := lm.stream("Hi", **SAMPLED))
        count = interrupted(lambda: lm.generate("The sea", max_new_tokens=4), point)
        assert text + "".join(stream) == expected, count
        return count

    count = with_a_stream(0)
    for point in range(1, points + 1):
        with_a_stream(count * point // (points + 1))


def running_out_in_a_step(folder):
    lm, passes = shardwise.load(folder, device="sim:0", device_map={"": "cpu"}), []
    expected = lm.generate(oracle.PROMPTS, num_beams=2, max_new_tokens=5)

    def run_out(*_):
        passes.append(None)
        if len(passes) == 4:
            raise torch.OutOfMemoryError

    with (
        lm._session.root.model.register_forward_hook(run_out),
        patch("shardwise.planning.planner._AFTER_RUNNING_OUT", 9),
    ):
        return tokens(lm.generate(oracle.PROMPTS, num_beams=2, max_new_tokens=5)), tokens(expected), len(passes)


def test_requests_are_recomputed_after_an_accelerator_runs_out_of_memory(simulator, checkpoint):
    found, expected, passes = simulator(running_out_in_a_step, checkpoint("llama"))
    assert found == expected and passes > 6


def test_closing_frees_the_weights_and_later_use_is_refused(checkpoint):
    with shardwise.load(checkpoint("llama"), device="cpu") as lm:
        next(stream := lm.stream("Hi", **LONG))
        weights = list(map(weakref.ref, lm._session.root.model.parameters()))
    gc.collect()
    assert weights and not any(each() is not None for each in weights)
    for use in (lambda: lm.generate("Hi"), lambda: next(stream), lambda: lm.score([("a", "b")]), lambda: lm.plan):
        with pytest.raises(ShardwiseError, match="has been closed"):
            use()
    lm.close()


def test_the_bar_for_a_prompt_is_shown_before_its_first_pass(lm, monkeypatch):
    events = []

    def bar(label, *_):
        events.append(label)
        return progress.progress(label, None)

    monkeypatch.setattr("shardwise.api.answering.progress", bar)
    with lm._session.model.root.model.register_forward_hook(lambda *_: events.append("pass")):
        list(lm.stream([9, 8, 7], max_new_tokens=1))
    assert events == ["Reading the prompt", "pass"]


def test_reading_shows_progress_and_has_a_rate_of_its_own(lm, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    lay_out = EnginePlanner.lay_out

    def in_small_passes(planner, capacity):
        runner = (setup := lay_out(planner, capacity)).runner
        runner.limit = BatchLimit(**vars(runner.limit) | {"tokens": 16})
        return setup

    monkeypatch.setattr(EnginePlanner, "lay_out", in_small_passes)
    with caplog.at_level(logging.INFO, "shardwise"):
        first, second = (lm.generate([list(range(2, 42))], min_new_tokens=3, max_new_tokens=3)[0][0] for _ in range(2))
    assert "Reading the prompt 16/40" in caplog.text and "read 40 at" in caplog.text and "wrote at" in caplog.text
    assert (first.prompt_tokens, first.cached_tokens, second.cached_tokens) == (40, 0, 39)
