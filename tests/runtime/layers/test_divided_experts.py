"""The host computes its share of a model for an accelerator: the answers, what crosses the link, and the plan."""

import gc
import io
import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

import shardwise
from shardwise.api.reporting.plan_view import show_plan
from shardwise.layouts import prefetch
from shardwise.machine.rates import Rates, Resource
from shardwise.planning import planner, site
from shardwise.planning.passes import Passes, graphs_in_a_step
from shardwise.runtime.layers import divided_experts
from shardwise.runtime.layers.divided_experts import DividedExperts
from shardwise.runtime.layers.experts import experts_in
from shardwise.sizes import GIB
from tests.support import gguf_files, layouts, mixtures, models, oracle
from tests.support.forecasts import held_to_forecast
from tests.support.simulated import streams
from tests.support.triton_kernels import interpreted, launched, needs_triton

pytestmark = pytest.mark.steps_only
LORA = {"lora_rank": 2, "lora_alpha": 4, "lora_target_modules": "q_proj"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@contextmanager
def dividing(shares, host_rows, store="cpu"):
    """The accelerator has the dense weights, and each block's share of the experts. Gives the options for that."""

    def places_of(*arguments):
        places = site.places_of(*arguments)
        blocks = [unit.name for unit in arguments[1].units if unit.experts.weights]
        divided = zip(blocks, shares, strict=True)
        return places | {name: replace(places[name].with_experts(store), kept=share) for name, share in divided}

    rows = nullcontext() if host_rows is None else mock.patch.object(Passes, "best_host_rows", lambda *_: host_rows)
    with mock.patch.object(planner, "places_of", places_of), rows:
        yield {"device_map": {"": "sim:1"}, "dtype": "float32"}


def divided_in(lm):
    return [each for each in map(experts_in, lm._session.root.model.modules()) if isinstance(each, DividedExperts)]


def kept_in(lm):
    return [{expert for expert, _ in each.kept} for each in divided_in(lm)]


@contextmanager
def restless():
    """Experts are ranked after every token, and the least lead is enough for an exchange."""
    with mock.patch.multiple(divided_experts, _PERIOD=1, _LEAD_FACTOR=1, _LEAD_USES=0):
        yield


def saved(kind, folder):
    """Gives a checkpoint, packed if `kind` names a GGUF type, and a folder with its weights dequantised."""
    if ":" not in kind:
        return mixtures.folder(kind), mixtures.folder(kind)
    model, metadata, tensors = gguf_files.contents(*kind.split(":"), hidden_size=32, intermediate_size=32)
    return gguf_files.write(folder / "model.gguf", metadata, tensors), models.save(model, folder / "plain")


def assert_any_division_answers_alike(file, plain, seed, triton, store):
    chance, model = random.Random(seed), models.reference(plain)
    shares = [chance.choice([0.25, 0.5, 0.75]), chance.choice([0, 0.25, 0.5, 1])]
    kernels = interpreted(large_tiles=True) if triton else nullcontext()
    with kernels, restless(), dividing(shares, chance.choice([1, 2, 32]), store) as options, held_to_forecast():
        lm = shardwise.load(file, **options)
        before = kept_in(lm)
        prompt = [chance.randrange(2, 250) for _ in range(7)]
        ((found,),) = lm.generate([prompt], min_new_tokens=4, max_new_tokens=4, do_sample=True, seed=1, logprobs=True)
    expected = model(torch.tensor([prompt + list(found.token_ids)])).logits[0, 6:-1].log_softmax(-1)
    expected = expected[range(4), list(found.token_ids)].tolist()
    assert list(found.token_logprobs) == pytest.approx(expected, abs=2e-4 if file == plain else oracle.ROUNDING)
    assert [len(each) for each in before] == [len(each) for each in kept_in(lm)]
    return before != kept_in(lm)


@pytest.mark.parametrize(
    ("kind", "triton", "store", "seeds"),
    [
        ("gpt_oss", True, "cpu", 1),
        ("qwen3_moe", False, "cpu", 1),
        *(slow(kind, True, "cpu", 3) for kind in ("qwen3moe:Q4_0", "gpt-oss:MXFP4", "gpt_oss", "granitemoe")),
        *(slow(kind, False, "cpu", 2) for kind in ("qwen3moe:Q8_0", "gpt_oss", "llama4_text")),
        *(slow(kind, False, "disk", 2) for kind in ("qwen3moe:Q8_0", "gpt_oss")),
    ],
)
@needs_triton
def test_any_division_gives_transformers_answers_while_experts_move(simulator, kind, triton, store, seeds, tmp_path):
    files = saved(kind, tmp_path)
    moved = [simulator(assert_any_division_answers_alike, *files, seed, triton, store) for seed in range(seeds)]
    assert any(moved)


def assert_trains_alike(file, plain, scratch):
    examples = oracle.uneven_examples(False, (9, 20, 3))
    with restless(), dividing([0.5, 0.25], None) as options, held_to_forecast():
        run = shardwise.train(model=file, data=examples, output_dir=scratch, **oracle.SGD | LORA | options)
    oracle.assert_run_matches(run, oracle.with_starting_adapter(models.reference(plain), plain, **LORA), examples)


@pytest.mark.parametrize("kind", ["qwen3_moe", slow("gpt_oss")])
def test_lora_gives_transformers_steps_while_experts_move(simulator, kind, tmp_path):
    simulator(assert_trains_alike, *saved(kind, tmp_path), tmp_path / "run")


def quantised_scores(folder):
    with restless(), dividing([0.5, 0.25], 32) as options:
        lm = shardwise.load(folder, load_in_4bit=True, **options)
        oracle.assert_scores_alike(lm, mixtures.dequantised(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4"))


@pytest.mark.slow
def test_experts_that_are_quantised_as_they_are_read_can_be_divided(simulator):
    simulator(quantised_scores, mixtures.folder("qwen3_moe", moe_intermediate_size=64, hidden_size=64))


def scores_in_half(folder):
    with interpreted(large_tiles=True), dividing([0.5, 0.25], 32) as options:
        on_host = {"device_map": {"": "sim:1", "model.layers.1": "cpu"}, "dtype": "float16"}
        lm = shardwise.load(folder, **options | on_host)
        oracle.assert_scores_alike(lm, models.reference(folder), oracle.PAIRS[:1], tolerance=0.05)
    assert "gate" in launched


@pytest.mark.slow
@needs_triton
def test_the_host_shares_blocks_and_experts_with_a_card_in_half_precision(simulator):
    simulator(scores_in_half, mixtures.folder("gpt_oss"))


def counts_of_two_more_tokens(lm):
    """Also gives the graphs that were captured, and those that the forecast counts."""
    found = []
    for length in (4, 2, 4):
        with streams.counting() as counts:
            lm.generate([[7]], min_new_tokens=length, max_new_tokens=length, speculate="off")
        found.append(vars(counts))
    step = (passes := Passes.of(lm._session.model.planner._facts, lm.plan)).step(1, 8)
    graphs = graphs_in_a_step(passes.facts.structure, lm.plan.places, lm.plan.settings.widen, lm.plan.host_rows)
    assert found[0]["captures"] == graphs and bool(graphs) == (Resource("launches", "sim:1") in step)
    more = {name: found[2][name] - found[1][name] for name in found[0]}
    assert more["replays"] == 2 * graphs
    return more, graphs, step.get(Resource("link", "sim:1"), 0)


def costs_of_divided_tokens(file):
    order = []

    def on_host(experts, *arguments, compute=DividedExperts._compute):
        order.append((launched[-3:], streams.counts.synchronisations))
        return compute(experts, *arguments)

    def on_device(experts, *arguments, compute=DividedExperts._grouped):
        order.append(streams.counts.synchronisations)
        return compute(experts, *arguments)

    with interpreted(large_tiles=True), dividing([0.5, 0.5], 1) as options:
        lm = shardwise.load(file, **options)
        with mock.patch.multiple(DividedExperts, _compute=on_host, _grouped=on_device):
            found = counts_of_two_more_tokens(lm)
    # The accelerator's kernels were queued before the host began, and the host did not wait for them.
    assert order[-1] == (["product", "gate", "product"], order[-2])
    return found


@needs_triton
@pytest.mark.parametrize("kind", ["qwen3_moe", slow("gpt-oss:MXFP4")])
def test_a_token_takes_one_sync_a_block_and_only_activations_cross_the_link(simulator, kind, tmp_path):
    more, graphs, forecast_bytes = simulator(costs_of_divided_tokens, saved(kind, tmp_path)[0])
    assert (graphs, more["synchronisations"], forecast_bytes) == (3, 2 * 3, 0)  # The third reads the token.
    activations = 2 * 2 * 4 * 32
    assert more["bytes_to_host"] < activations + 2 * 128 and more["staged_bytes"] == 0
    assert more["bytes_to_device"] - activations < 2 * 8192  # A step's inputs list the cache's slots.


def costs_of_blocks_on_the_host(folder, stores, host_rows):
    blocks = layouts.blocks_in(folder)
    device_map = {"": "sim:1"} | {blocks[at] if isinstance(at, int) else at: store for at, store in stores.items()}
    with mock.patch.object(Passes, "best_host_rows", lambda *_: host_rows), held_to_forecast():
        lm = shardwise.load(folder, device_map=device_map)
        found = counts_of_two_more_tokens(lm)
        oracle.assert_generates_alike(lm, models.reference(folder), oracle.PROMPTS[:2], num_beams=2, max_new_tokens=3)
    return found


@pytest.mark.parametrize(
    ("family", "stores", "host_rows", "graphs"),
    [
        ("llama", {1: "cpu", "model.embed_tokens": "cpu"}, 2, 1 + 7 + 1),
        ("llama", {1: "cpu"}, 0, 0),
        slow("gpt2", {0: "cpu", 1: "cpu"}, 8, 1 + 2 * 4),
        slow("llama", {0: "cpu", 1: "disk"}, 8, 0),
        slow("llama", {"model.embed_tokens": "disk"}, 0, 2),
    ],
)
def test_the_host_multiplies_by_its_blocks_between_graphs(simulator, checkpoint, family, stores, host_rows, graphs):
    more, found, forecast_bytes = simulator(costs_of_blocks_on_the_host, checkpoint(family), stores, host_rows)
    assert found == graphs and bool(forecast_bytes) == (not graphs)
    if graphs:
        assert more["synchronisations"] == 2 * graphs and more["bytes_to_device"] < 2 * 12_000
    else:
        assert more["bytes_to_device"] > 2 * forecast_bytes


def locked_for_each_share(folder):
    """Plans that differ only in the accelerator's share are applied in turn."""
    gc.collect()
    before, found = streams.locked_bytes, []
    with dividing([0.5, 0.5], 1) as options, mock.patch.object(divided_experts, "SLAB_BYTES", 3 * 9216):
        lm = shardwise.load(folder, **options)
        for share in (0.25, 0.875, 0.5, 0):
            places = {name: replace(place, kept=share) for name, place in lm.plan.places.items() if place.experts}
            lm._session.model.apply(replace(lm.plan, places=lm.plan.places | places))
            gc.collect()
            found.append(([len(each) for each in kept_in(lm)], streams.locked_bytes - before))
        oracle.assert_scores_alike(lm, models.reference(folder))
    return found


def test_the_host_holds_and_locks_only_what_the_accelerator_lacks(simulator):
    expert = 3 * 24 * 32 * 4
    found = simulator(locked_for_each_share, mixtures.folder("qwen3_moe"))
    assert found == [([kept] * 2, 2 * (8 - kept) * expert) for kept in (2, 7, 4, 0)]


def locked_within(folder, most):
    gc.collect()
    with mock.patch.object(prefetch, "_MOST_LOCKED", streams.locked_bytes + most), dividing([0, 0], 0) as options:
        before, lm = streams.locked_bytes, shardwise.load(folder, **options)
        with streams.counting() as counts:
            oracle.assert_scores_alike(lm, models.reference(folder))
        return streams.locked_bytes - before, counts.staged_bytes


def test_what_is_past_the_limit_on_locked_memory_is_staged(simulator):
    locked, staged = simulator(locked_within, mixtures.folder("qwen3_moe"), 50_000)
    assert 40_000 < locked <= 50_000 and staged > 0


@pytest.fixture(scope="module")
def large_plan(tmp_path_factory):
    """Qwen3-30B-A3B takes 57 GiB in bfloat16."""
    folder = tmp_path_factory.mktemp("qwen")
    transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, dtype="bfloat16").save_pretrained(folder)
    found, real = [], Passes.best_host_rows
    with mock.patch.object(Passes, "best_host_rows", lambda *given: found.append(given[0]) or real(*given)):
        return shardwise.plan(folder, hardware="1x24GiB", max_memory="cpu=42GiB"), found[0]


def test_a_plan_divides_a_mixture_that_neither_could_hold_and_says_what_computes_where(large_plan):
    plan, passes = large_plan
    show_plan(plan, shown := io.StringIO())
    assert "disk" not in plan.device_map.values() and plan.peak_bytes["cuda:0"] > 22 * GIB
    assert "computed on cpu" in shown.getvalue() and "the most used 3" in shown.getvalue()
    passes = replace(passes, host_rows=plan.host_rows)
    assert [Resource("link", "cuda:0") in passes.blocks(tokens, 8) for tokens in (1, 4096)] == [False, True]


@pytest.mark.parametrize(("changes", "rows"), [({"link": 1e9}, 32), ({}, 8), ({"memory": 5e9}, 0)])
def test_the_rates_decide_how_many_rows_the_host_takes(large_plan, changes, rows):
    class Machine(Rates):
        def of(self, resource):
            is_changed = resource.kind in changes and (resource.kind, resource.device) != ("memory", "cuda:0")
            return changes[resource.kind] if is_changed else super().of(resource)

    assert large_plan[1].best_host_rows(Machine(), trains=False) == rows
