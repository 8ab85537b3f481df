"""Whole models on the Triton kernels: their answers, their counts of launches and syncs, and their forecasts."""

import functools
from contextlib import nullcontext
from dataclasses import replace
from unittest import TestCase, mock

import pytest
import torch

import shardwise
from shardwise.kernels.gpu import products
from shardwise.machine.capabilities import TABLE
from shardwise.machine.rates import Resource
from shardwise.planning.passes import Passes
from shardwise.runtime.layers.block_experts import Experts
from tests.support import formats, gguf_files, layouts, mixtures, models, oracle
from tests.support.forecasts import held_to_forecast
from tests.support.simulated import streams
from tests.support.triton_kernels import interpreted, launched, needs_triton

pytestmark = [needs_triton, pytest.mark.steps_only]

ON_DEVICE = {"device": "sim:1"}
LORA = {"lora_rank": 4, "lora_alpha": 32}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @functools.cache
    def made(family, kind="Q4_0", **changes):
        """Gives a GGUF file, and a folder with the same weights dequantised."""
        model, metadata, tensors = gguf_files.contents(family, kind, **changes)
        file = gguf_files.write(tmp_path_factory.mktemp("packed") / "model.gguf", metadata, tensors)
        return file, models.save(model, tmp_path_factory.mktemp("plain"))

    return made


def assert_generates_in_a_graph(file, plain, options=ON_DEVICE, captures=1):
    with interpreted(large_tiles=True), held_to_forecast(), streams.counting() as counts:
        lm = shardwise.load(file, **options)
        oracle.assert_generates_alike(lm, models.reference(plain), ["Hello"], min_new_tokens=4, max_new_tokens=4)
        step = Passes.of(lm._session.model.planner._facts, lm.plan).step(1, 8)
    assert counts.captures == captures and bool(captures) == (Resource("launches", "sim:1") in step)
    assert "attend_tiles" in launched


def assert_trains_alike(file, plain, scratch, options=ON_DEVICE):
    examples = oracle.uneven_examples(False, (9, 4))
    with interpreted(large_tiles=True), held_to_forecast():
        settings = LORA | oracle.SGD | options | {"save_steps": 0, "merge": True}
        run = shardwise.train(model=file, data=examples, output_dir=scratch, **settings)
    oracle.assert_run_matches(run, oracle.with_starting_adapter(models.reference(plain), plain, **LORA), examples)
    assert "product" in launched


def test_a_packed_mixture_generates_as_transformers_does(simulator, files):
    simulator(assert_generates_in_a_graph, *files("qwen3moe", **_SMALL))


def test_a_packed_mixture_takes_lora_steps_as_transformers_does(simulator, files, tmp_path):
    simulator(assert_trains_alike, *files("qwen3moe", **_SMALL), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3", "qwen3next", "nemotron_h_moe", "gemma2", "gpt2"])
def test_other_families_in_gguf(simulator, files, family, tmp_path):
    both = files(family, "MXFP4" if family == "gpt-oss" else "Q8_0")
    simulator(assert_generates_in_a_graph, *both)
    simulator(assert_trains_alike, *both, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "captures"), [("qwen3_moe", 1), ("gpt_oss", 1), ("llama4_text", 0)])
def test_unquantised_experts_take_the_same_path(simulator, kind, captures):
    simulator(assert_generates_in_a_graph, mixtures.folder(kind), mixtures.folder(kind), ON_DEVICE, captures)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "captures"), [("mixed", 0), ("split", 5)])
def test_other_layouts_give_the_same_answers(simulator, files, layout, captures, tmp_path):
    """Blocks from disk allow no graph. A split model gets another after each copy between its devices."""
    file, plain = files("granitemoe")
    options = layouts.options_for(layout, plain, "sim:1", "sim:0")
    simulator(assert_generates_in_a_graph, file, plain, options, captures)
    simulator(assert_trains_alike, file, plain, tmp_path, options)


def counts_of_a_token(file, mixture=True):
    """Gives what three more tokens cost, the kernels of a step, and the launches of each call of a block's experts."""
    found, of_experts = [], []

    def counted(*arguments, call=Experts.__call__):
        before = streams.counts.launches
        result = call(*arguments)
        of_experts.append(streams.counts.launches - before)
        return result

    with interpreted(large_tiles=True), mock.patch.object(Experts, "__call__", counted) if mixture else nullcontext():
        lm = shardwise.load(file, **ON_DEVICE)
        for length in (2, 5, 2, 5):
            with streams.counting() as counts:
                lm.generate([[7]], min_new_tokens=length, max_new_tokens=length)
            found.append(vars(replace(counts)))
            step = launched[:] if len(found) == 1 else step  # noqa: F821
    step = step[: step.index("dequantise", 1)] if step.count("dequantise") > 1 else step
    return {name: found[3][name] - found[2][name] for name in found[0]}, step, of_experts[:1]


@pytest.mark.parametrize("family", ["qwen3moe", slow("gpt-oss")])
def test_a_token_takes_one_graph_and_one_sync_and_a_product_one_launch(simulator, files, family):
    more, step, of_experts = simulator(counts_of_a_token, files(family, **_SMALL | {"num_hidden_layers": 2})[0])
    assert (more["replays"], more["synchronisations"], more["captures"]) == (3, 3, 0)
    assert more["bytes_to_host"] < 3 * 64 and more["bytes_to_device"] < 3 * 8192
    block = ["product"] * 3 + ["attend_tiles", "join_tiles", "product", "product", "gate", "product"]
    assert (step, of_experts) == (["dequantise", *block, *block, "product"], [4])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_K", "awq"])
def test_so_does_a_dense_models_token(simulator, files, kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    file, _ = formats.published(tmp_path, kind) if kind == "awq" else files("llama", kind, **sizes)
    more, step, _ = simulator(counts_of_a_token, file, False)
    assert (more["replays"], more["synchronisations"], more["captures"]) == (3, 3, 0)
    block = ["product"] * 3 + ["attend_tiles", "join_tiles"] + ["product"] * 4
    assert step[:9] == block if kind == "awq" else step == ["dequantise", *block, "product"]


@pytest.mark.slow
def test_launches_of_a_pass_and_of_a_lora_step_do_not_grow_with_the_experts(simulator, files, tmp_path):
    from tests.layouts.test_lean_accelerator import around_last_step

    found = []
    for experts in (4, 16):
        file, _ = files("qwen3moe", **_SMALL, num_local_experts=experts)
        found.append(simulator(_step_and_pass, around_last_step, file, tmp_path / str(experts)))
    assert found[0] == found[1] and found[0][0].synchronisations == 2


def _step_and_pass(around_last_step, file, scratch):
    with interpreted(large_tiles=True):
        lm = shardwise.load(file, **ON_DEVICE)
        with streams.counting() as counts:
            lm.score([([5], list(range(90)))])
        step, _ = around_last_step(streams.counting, file, scratch, LORA | {"micro_batch_tokens": 80})
    return step, counts.launches, counts.synchronisations


def notes_of_the_self_check(file, plain, broken):
    def dequantised(matrix, *arguments, right=products.DeviceMatrix.dequantised):
        return right(matrix, *arguments) * (1.1 if broken else 1)

    with (
        interpreted(large_tiles=True, checked=True),
        mock.patch.object(products.DeviceMatrix, "dequantised", dequantised),
    ):
        logs = TestCase().assertLogs("shardwise") if broken else TestCase().assertNoLogs("shardwise", "WARNING")
        with logs as found, streams.counting() as counts:
            lm = shardwise.load(file, **ON_DEVICE)
            step = Passes.of(lm._session.model.planner._facts, lm.plan).step(1, 8)
            oracle.assert_generates_alike(lm, models.reference(plain), ["Hi"], min_new_tokens=3, max_new_tokens=3)
        assert TABLE["sim"].step_attention and TABLE["sim"].packed_products != broken
    assert counts.captures == (not broken) == (Resource("launches", "sim:1") in step)
    return "".join(found.output) if broken else ""


@pytest.mark.parametrize("broken", [True, False])
def test_kernels_that_fail_their_check_leave_the_work_and_the_forecast_to_torch(simulator, files, broken):
    notes = simulator(notes_of_the_self_check, *files("qwen3moe", **_SMALL), broken)
    assert ("packed_products is turned off" in notes) == broken


def launches_without_kernels(rows):
    from shardwise.formats.gguf.source import GgufSource
    from shardwise.weights.sources import MemoryTensor
    from tests.support.packed import random_packed

    matrix, x = random_packed("Q4_K", rows, 256), torch.randn(1, 256)
    source, given = GgufSource(MemoryTensor(matrix.codes), "Q4_K").held("sim:0"), x.to("sim:0")
    with mock.patch("shardwise.weights.sources.TILE_BYTES", 4096):
        GgufSource(MemoryTensor(matrix.codes), "Q4_K").read()
        for _ in range(2):
            with streams.counting() as counts:
                found = source.matmul(given, None, False, lambda tile: tile)
    torch.testing.assert_close(found.cpu(), x @ matrix.torch_widened().T)
    return counts.launches, counts.synchronisations


def test_without_kernels_a_device_dequantises_more_than_a_cpus_tile_at_once(simulator):
    assert simulator(launches_without_kernels, 4) == simulator(launches_without_kernels, 40)
