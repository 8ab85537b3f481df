"""What a loaded model keeps between calls, and what it lets go."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise
from shardwise.runtime.layers.slot_pool import SlotPool
from tests.support import models

PROMPT = list(range(40, 70))


def scale_all(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.5)


def erase_a_row_unseen(model):
    model.model.embed_tokens.weight.data[PROMPT[-2]] = 0


def replace_a_tensor(model):
    model.model.norm.weight.data = -model.model.norm.weight.data


def ban_the_answer(model):
    model.generation_config.suppress_tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=1)[0, -1:].tolist()


def test_a_built_model_answers_as_it_is_at_each_call():
    model = models.build("llama")
    lm = shardwise.load(model, tokenizer=models.byte_tokenizer(), device="cpu")
    for change in (scale_all, erase_a_row_unseen, replace_a_tensor, ban_the_answer):
        lm.generate(PROMPT, max_new_tokens=4)
        change(model)
        found = lm.generate(PROMPT, max_new_tokens=4)[0][0]
        expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=4)
        assert found.token_ids == expected[0, len(PROMPT) :].tolist(), change.__name__
        logprobs = model(expected).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)
        assert found.score == pytest.approx(logprobs[range(4), found.token_ids].sum().item(), abs=1e-4)
    session = lm._session
    lm.score([("a", "b")])
    assert lm._session is session


def test_a_stream_from_before_a_change_leaves_no_cache_for_later_calls():
    model, tokenizer = models.build("llama"), models.byte_tokenizer()
    lm = shardwise.load(model, tokenizer=tokenizer, device="cpu")
    next(paused := lm.stream(PROMPT, max_new_tokens=20))
    scale_all(model)
    expected = lm.generate(PROMPT, max_new_tokens=4)[0][0]
    list(paused)
    assert lm.generate(PROMPT, max_new_tokens=4)[0][0].score == pytest.approx(expected.score, abs=1e-4)


def test_lazy_prompts_and_pairs_may_use_the_same_model(checkpoint):
    lm, found = shardwise.load(checkpoint("gpt2"), device="cpu"), []

    def ids(prompt):
        return lm.generate(prompt, max_new_tokens=2)[0][0].token_ids

    def ask(collect):
        with ThreadPoolExecutor(1) as pool:
            scores = lm.score(collect((each, pool.submit(ids, each).result(30)) for each in "ab"))
        found.append((scores, lm.generate(collect(map(ids, "ab")), max_new_tokens=2)))

    ask(list)
    (thread := threading.Thread(target=ask, args=[iter], daemon=True)).start()
    thread.join(30)
    assert found == [found[0]] * 2


def test_a_stream_that_is_left_during_another_call_ends_after_that_call(checkpoint):
    model = checkpoint("gpt2")
    lm, options = shardwise.load(model, assistant_model=model, device="cpu"), {"max_new_tokens": 30}
    expected = lm.generate("The sea", **options)[0][0].token_ids
    next(left := lm.stream("The sky", **options))
    with lm._session.root.model.register_forward_hook(lambda *_: left.close()):
        assert lm.generate("The sea", **options)[0][0].token_ids == expected
    assert not lm._session.shared.is_busy


def test_a_paused_stream_may_be_collected_with_its_model(checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (errors := []).append)
    cycle = [shardwise.load(checkpoint("gpt2"), device="cpu").stream("The sky")]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert not errors


class Stop(KeyboardInterrupt):
    pass


def interrupted(call, after):
    """The error of a call that is interrupted as it enters its `after`th function, or the count if it has fewer."""
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if "shardwise" in frame.f_code.co_filename and (count := count + 1) == after:
            raise Stop

    sys.settrace(watch)
    try:
        call()
    except Stop as error:
        return error
    finally:
        sys.settrace(None)
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("points", [6, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "method"), [("llama", "generate"), ("llama", "stream"), ("t5", "generate")])
def test_a_kept_traceback_holds_no_cache(checkpoint, monkeypatch, family, method, points):
    lm, caches, make = shardwise.load(checkpoint(family), device="cpu"), weakref.WeakSet(), SlotPool.__init__
    monkeypatch.setattr(SlotPool, "__init__", lambda self, *a, **k: (make(self, *a, **k), caches.add(self))[0])

    def call():
        return list(getattr(lm, method)(PROMPT[:12], max_new_tokens=5, min_new_tokens=5))

    expected, count = call(), interrupted(call, 0)
    gc.disable()  # the memory must be free before the next call, whenever the collector runs
    try:
        errors = []
        for point in range(1, points + 1):
            errors.append(interrupted(call, count * point // (points + 1)))
            lm._session.shared.suspend()  # between two steps the engine has the cache, until the next call does this
            kept = lm._session.model.context.cache
            assert set(caches) <= ({*kept.pools, kept.states} if kept else set()), errors[-1]
    finally:
        gc.enable()
    assert any(isinstance(error, Stop) for error in errors) and call() == expected
