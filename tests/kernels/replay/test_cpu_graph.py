"""Recorded decoding steps are replayed where that is right, and nowhere else."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import shardwise
from shardwise.kernels.replay import cpu_graph
from shardwise.runtime.cache import steps as static_steps
from shardwise.runtime.layers.slot_pool import SlotPool
from tests.support import models, oracle, patches

pytestmark = pytest.mark.shallow

LONG = {"min_new_tokens": 12, "max_new_tokens": 12}
FAMILIES = ["gpt2", "neox", "opt", "llama", "flan-t5", "mistral-window", "gemma2-soft-caps", "mixtral"]


@pytest.fixture
def replayed(monkeypatch):
    calls, original = [], cpu_graph._play
    with patches.optional():  # each test says how many replays it expects, which may be none
        monkeypatch.setattr(cpu_graph, "_play", lambda steps: (calls.append(len(steps)), original(steps)))
    return calls


@pytest.mark.parametrize("device_map", ["auto", {"": "disk"}])
@pytest.mark.parametrize("family", FAMILIES[:6])
@pytest.mark.covering
def test_most_steps_are_replayed_and_give_the_same(checkpoint, family, device_map, replayed):
    lm = shardwise.load(checkpoint(family), device="cpu", device_map=device_map)
    replayed.clear()
    oracle.assert_generates_alike(lm, models.reference(checkpoint(family)), ["Hi", "Sky"], num_beams=2, **LONG)
    assert len(replayed) == 9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_outgrown_shapes_and_rows_that_leave(checkpoint, family, device, monkeypatch):
    lm, model = shardwise.load(checkpoint(family), device=device, dtype="float32"), models.reference(checkpoint(family))
    assert lm._session.root.fast.replay
    monkeypatch.setattr(static_steps, "_SPARE_STEPS", 4)
    prompts = [*oracle.PROMPTS, "Short one"]
    sampling = {"do_sample": True, "seed": 1, "num_return_sequences": 2, "max_new_tokens": 12}
    samples = [each.token_ids for found in lm.generate(prompts, **sampling) for each in found]
    ends = [ids[min(2 + at, len(ids) - 1)] for at, ids in enumerate(samples[1:])]
    model.generation_config.eos_token_id = lm._session.spec.generation_config.eos_token_id = ends
    assert len({len(each.token_ids) for found in lm.generate(prompts, **sampling) for each in found}) > 2
    oracle.assert_generates_alike(lm, model, prompts, **sampling)
    oracle.assert_generates_alike(lm, model, prompts[:2], num_beams=3, max_new_tokens=8)


def test_a_short_prompt_goes_on_after_one_that_filled_the_context(checkpoint):
    lm, model = shardwise.load(checkpoint("gpt2"), device="cpu"), models.reference(checkpoint("gpt2"))
    long, short = (found[0].token_ids for found in lm.generate(["a" * 92, "Hi"], min_new_tokens=20))
    assert long == oracle.generate(model, "a" * 92, min_new_tokens=4, max_new_tokens=4)[0][0]
    assert short == oracle.generate(model, "Hi", min_new_tokens=20, max_new_tokens=20)[0][0]


def test_finished_rows_leave_the_batch(checkpoint):
    lm, rows = shardwise.load(checkpoint("gpt2"), device="cpu"), []
    sampling = {"do_sample": True, "seed": 1, "num_return_sequences": 8, "max_new_tokens": 8}
    ends = [each.token_ids[1] for each in lm.generate("Hi", **sampling)[0][:5]]
    lm._session.spec.generation_config.eos_token_id = ends
    lm._session.root.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: rows.append(len(out)))
    assert max(len(each.token_ids) for each in lm.generate("Hi", **sampling)[0]) > 2
    assert max(rows) >= 6 and rows[-1] <= 3


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda x: (x * 2).sin_()[:, 1:].cumsum(1), 3),
        (lambda x: x + torch.arange(8).cos(), 1),
        (lambda x: torch.ones(2, 8).mul_(x), 2),
        (lambda x: x[torch.tensor([1, 0])], 1),
        (lambda x: x * 2 if x.sum() > 0 else x * 3, None),
        (lambda x: x[x > 0].sum() + x, None),
        (lambda x: x.mul_(2), None),
        (lambda x: torch.tensor([[1.0] * 8] * 2).add_(x), None),
    ],
)
def test_a_graph_keeps_what_its_input_affects_and_never_bakes_in_what_the_data_decides(function, steps, replayed):
    first, second = torch.randn(2, 2, 8, generator=torch.Generator().manual_seed(0))
    fixed = first.clone()
    result, replay = cpu_graph.record(function, fixed, lambda steps: [step.run for step in steps])
    torch.testing.assert_close(result, function(first))
    if steps is None:
        assert replay is None
    else:
        fixed.copy_(second)
        replay()
        torch.testing.assert_close(result, function(second))
        assert replayed == [steps]


def test_recordings_stay_inside_their_allowance(checkpoint, monkeypatch, replayed):
    lm = shardwise.load(checkpoint("gpt2"), device="cpu")
    monkeypatch.setattr(cpu_graph, "MOST_BYTES", 100)
    replayed.clear()
    oracle.assert_generates_alike(lm, models.reference(checkpoint("gpt2")), ["Hi"], **LONG)
    assert not replayed


def test_a_dropped_cache_is_freed_without_the_garbage_collector(checkpoint, monkeypatch):
    lm, layers, original = shardwise.load(checkpoint("gpt2"), device="cpu"), [], SlotPool.tensor
    monkeypatch.setattr(SlotPool, "tensor", lambda *how: (layers.append(weakref.ref(made := original(*how))), made)[1])
    gc.disable()
    try:
        lm.generate("Hi", **LONG)
        lm._session.model.context.cache = None
        assert layers and all(layer() is None for layer in layers)
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_inference_mode_gives_the_same(checkpoint, family):
    lm, model = shardwise.load(checkpoint(family), device="cpu"), models.reference(checkpoint(family))
    with torch.inference_mode():
        oracle.assert_generates_alike(lm, model, ["Hi", "Sky"], num_beams=2, **LONG)


def test_threads_that_share_a_model_each_get_their_own_answer(checkpoint):
    lm, prompts = shardwise.load(checkpoint("gpt2"), device="cpu"), list("abcdef")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda prompt: "".join(lm.stream(prompt, **LONG)), prompts))
    assert found == [each[0].text for each in lm.generate(prompts, **LONG)]


def test_a_replay_tracks_no_gradients(checkpoint, monkeypatch):
    lm, tracked, original = shardwise.load(checkpoint("gpt2")), [], cpu_graph._play
    monkeypatch.setattr(cpu_graph, "_play", lambda steps: (tracked.append(torch.is_grad_enabled()), original(steps)))
    lm.generate("Hi", **LONG)
    assert set(tracked) == {False}


def test_later_calls_of_other_sizes_replay_every_token(checkpoint):
    folder, greedy = checkpoint("llama"), {"do_sample": False, "speculate": "off"}
    lm, passes = shardwise.load(folder), []
    for length, count in ((40, 8), (30, 1), (2, 4)):
        lm.generate(list(range(3, 3 + length)), min_new_tokens=count, max_new_tokens=count, **greedy)
    lm._session.model.root.model.register_forward_hook(lambda *_: passes.append(1))
    found = lm.generate([[7]], min_new_tokens=20, max_new_tokens=20, **greedy)[0][0]
    assert not passes
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([[7]]), min_new_tokens=20, max_new_tokens=20, do_sample=False
    )
    assert found.token_ids == expected[0, 1:].tolist()
