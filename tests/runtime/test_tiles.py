"""Blocks that run in tiles of tokens give plain transformers' losses and gradients, in less memory."""

import copy
import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers

import shardwise
from benchmarks.plans import PUBLISHED
from shardwise import ShardwiseError
from shardwise.planning.workloads.base import Workload
from shardwise.runtime.layers import tiles
from tests import test_matrix as matrix
from tests.layouts.training.test_distributed import assert_same_run, trainer_options, uneven_job
from tests.support import layouts, mixtures, models, offloading, oracle, patches
from tests.support.forecasts import held_to_forecast, offered_budgets
from tests.support.quantised import NF4
from tests.tasks.training.objectives.jobs import OBJECTIVES, job
from tests.tasks.training.test_balancing import assert_balances_as_transformers

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]
slow = pytest.mark.slow

TILED = [family for family in models.FAMILIES if "t5" not in family]
TILED += ["mistral-window", "gemma2-soft-caps", "llama-dynamic-rope", "mixtral", "granite", "gpt-oss", "deepseek-v3"]
LORA = {"lora_rank": 2, "lora_alpha": 16}


def tile_for(*case):
    return random.Random(repr(case)).randint(3, 24)


@contextmanager
def in_tiles(tile):
    """Every plan that scores or trains has this tile, and short spans count as long. Fails unless a row was cut."""
    real_limit, real_attend, counts = Workload._pass_limit, tiles._attend_whole, []
    with (
        mock.patch.object(
            Workload, "_pass_limit", lambda work, facts, size, _=None: real_limit(work, facts, size, tile)
        ),
        mock.patch.object(tiles, "_attend_whole", lambda each: counts.append(each[0][1].shape[1]) or real_attend(each)),
        patches.optional(),
        mock.patch("shardwise.runtime.layers.attention.interface.LONG_SPAN", 8),
        mock.patch("shardwise.runtime.layers.attention.softmax._MASKED_BLOCK", 7),
    ):
        yield
    assert tile in counts


def assert_cell_matches(tile, *cell):
    with in_tiles(tile):
        matrix.assert_cell_matches(*cell)


@pytest.mark.parametrize("task", [matrix.scoring, matrix.training])
@pytest.mark.parametrize("layout", layouts.HOST_LAYOUTS)
@pytest.mark.parametrize("family", TILED)
@pytest.mark.covering
def test_on_the_host(checkpoint, family, layout, task, tmp_path):
    if family == "gptj" and transformers.__version__.startswith("5.17"):
        pytest.skip("it takes the fallback path there, which cannot be tiled")
    assert_cell_matches(tile_for(family, layout), task, checkpoint(family), layout, tmp_path)


@pytest.mark.parametrize("task", [matrix.scoring, matrix.training])
@pytest.mark.parametrize("layout", layouts.DEVICE_LAYOUTS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt-oss"])
@pytest.mark.covering
def test_on_simulated_devices(simulator, checkpoint, family, layout, task, tmp_path):
    cell = task, checkpoint(family), layout, tmp_path, "sim:0", "sim:1"
    simulator(assert_cell_matches, tile_for(family, layout), *cell)


@pytest.mark.parametrize(
    "changes", [{}, pytest.param(LORA | NF4 | {"device_map": {"": "disk"}}, marks=slow)], ids=["full", "streamed QLoRA"]
)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective(checkpoint, tmp_path, objective, changes):
    settings = job(objective, checkpoint("mistral-window" if changes else "llama"), tmp_path, **changes)
    expected = shardwise.train(**settings, output_dir=tmp_path / "whole")
    with in_tiles(4), mock.patch("shardwise.runtime.layers.attention.interface.LONG_SPAN", 2), patches.optional():
        assert_same_run(shardwise.train(**settings, output_dir=tmp_path / "tiles"), expected, 1e-4)


@pytest.mark.parametrize(
    ("trainer", "changes"),
    [("fsdp", {}), pytest.param("zero3", LORA, marks=slow)]
    + [pytest.param(*case, marks=slow) for case in [("ddp", {}), ("ddp", LORA | NF4), ("zero2", {}), ("zero3", {})]],
)
def test_ranks_may_have_different_numbers_of_tiles(two, checkpoint, tmp_path, trainer, changes):
    settings = uneven_job(checkpoint, "llama") | changes
    tiled = settings | trainer_options(trainer, tmp_path) | {"tile_tokens": 13}
    found = two(shardwise.train, **tiled, output_dir=tmp_path / "two")
    assert_same_run(found, shardwise.train(**settings, output_dir=tmp_path / "one"))


@pytest.mark.parametrize(
    "changes",
    [LORA | NF4, *(pytest.param(each, marks=slow) for each in ({"freeze": "*.0.*"}, {"dtype": "bfloat16"}))],
)
def test_with_other_features(checkpoint, tmp_path, changes):
    settings = uneven_job(checkpoint, "llama") | changes
    whole, tiled = (
        shardwise.train(**settings, tile_tokens=each, output_dir=tmp_path / str(each)) for each in (None, 11)
    )
    assert_same_run(tiled, whole, 2e-3 if "dtype" in changes else 1e-5)


def test_offloaded_weights_and_stored_inputs(checkpoint, tmp_path):
    settings = offloading.job_for(checkpoint("neox"), max_steps=2)
    whole = offloading.outcome(shardwise.train(**settings, output_dir=tmp_path / "whole"))
    with offloading.offloading(offloading.tiers_for("disk", "cpu"), "disk"):
        found = offloading.outcome(shardwise.train(**settings, tile_tokens=16, output_dir=tmp_path / "tiles"))
    offloading.assert_same_outcome(found, whole, models.reference(checkpoint("neox")).state_dict())


@pytest.mark.parametrize("kind", ["qwen3_moe", *(pytest.param(kind, marks=slow) for kind in ("gpt_oss", "granitemoe"))])
def test_routers_are_balanced_over_whole_examples(kind, tmp_path):
    if kind == "granitemoe" and transformers.__version__.startswith("5.17"):
        pytest.skip("it reports no router's logits in this version")
    assert_balances_as_transformers(mixtures.folder(kind), tmp_path, tile_tokens=12)


def test_hooks_and_hidden_states(checkpoint):
    def read():
        lm = shardwise.load(checkpoint("llama"))
        with lm.hook("model.layers.0", torch.tanh), lm.hook("model.layers.1.self_attn.k_proj", torch.neg):
            return [each.logprob for each in lm.score(oracle.PAIRS)], list(lm.hidden_states(oracle.PROMPTS, [1, -1]))

    with in_tiles(5):
        found = read()
    torch.testing.assert_close(found, read(), atol=1e-4, rtol=1e-5)


def resumed_with(sizes, settings, folder):
    """Takes one step with each size of tile, and resumes between them."""
    for step, size in enumerate(sizes, 1):
        run = shardwise.train(**settings | {"max_steps": step}, tile_tokens=size, resume=True, output_dir=folder)
    return run


def dropping(folder, **changes):
    examples = oracle.uneven_examples(False, (30, 9))
    return oracle.SGD | {"model": folder, "data": examples, "dropout": 0.3, "micro_batch_tokens": 40} | changes


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), pytest.param("mistral-window", LORA | {"lora_dropout": 0.3}, marks=slow)],
)
def test_dropout_is_that_of_whole_blocks_and_resumes_with_other_tiles(checkpoint, tmp_path, family, changes):
    settings = dropping(checkpoint(family), **changes)
    whole = shardwise.train(**settings, output_dir=tmp_path / "whole")
    assert_same_run(resumed_with([7, 16], settings, tmp_path / "tiles"), whole)


def test_the_size_of_the_tiles_does_not_choose_the_passes_whose_masks_differ(checkpoint, tmp_path):
    settings = dropping(checkpoint("gpt2"), data=oracle.uneven_examples(False, (9, 5)), micro_batch_tokens=None)
    assert_same_run(*(shardwise.train(**settings, tile_tokens=at, output_dir=tmp_path / str(at)) for at in (3, 99)))


def assert_does_not_depend_on_tiles(settings, scratch):
    one = shardwise.train(**settings, tile_tokens=99, output_dir=scratch / "one")
    assert_same_run(resumed_with([16, 11], settings, scratch / "several"), one)
    undropped = oracle.sgd_steps(models.reference(settings["model"]), settings["data"], 1, 0)
    assert abs(one.metrics[0]["grad_norm"] / undropped[0][1] - 1) > 0.01


def test_torchs_own_dropout_does_not_depend_on_the_tiles(simulator, checkpoint, tmp_path):
    """OPT calls the function and not a module, and an accelerator draws attention's masks itself."""
    simulator(assert_does_not_depend_on_tiles, dropping(checkpoint("opt"), device="sim:0", dtype="float32"), tmp_path)


def peak_in_least_memory(folder, scratch, length, settings):
    """Runs in the budget that a refusal offers. Returns the peak, the forecast and the size of the tiles."""
    ids, sizes = [2 + at % 250 for at in range(length)], []

    def run(budgets):
        if settings is None:
            return shardwise.load(folder, device="sim:0", max_memory=budgets).score([(ids[:1], ids[1:])])
        data = {"data": [{"input_ids": ids, "labels": ids}], "max_length": length, "max_steps": 1, "save_steps": 0}
        return shardwise.train(model=folder, max_memory=budgets, output_dir=scratch, **oracle.SGD | data | settings)

    with mock.patch("shardwise.planning.workloads.base._TILES", (64,)):
        with pytest.raises(ShardwiseError) as refusal:
            run({"sim:0": 3_000_000})
        real = tiles._attend_whole
        counted = mock.patch.object(tiles, "_attend_whole", lambda each: sizes.append(len(each)) or real(each))
        with counted, held_to_forecast(traced=True) as peaks:
            run(offered_budgets(refusal.value))
    return *peaks["sim:0"], max(sizes)


@pytest.mark.parametrize(
    ("family", "settings"),
    [pytest.param("llama", LORA, marks=slow), ("llama", None)]
    + [
        pytest.param(family, {}, marks=slow)
        for family in ("llama", "neox", "gpt-oss", "gemma2-soft-caps", "deepseek-v3")
    ]
    + [pytest.param("llama", LORA | {"dtype": "bfloat16", "lora_dropout": 0.1}, marks=slow)],
)
def test_the_planner_takes_tiles_when_nothing_else_fits_and_the_forecast_holds(simulator, tmp_path, family, settings):
    wide = {"hidden_size": 128, "intermediate_size": 1024, "max_position_embeddings": 640}
    wide |= {"num_hidden_layers": 2, "head_dim": 32} if family != "deepseek-v3" else {"num_hidden_layers": 2}
    folder = models.save(models.build(family, **wide), tmp_path / "model")
    peak, forecast, count = simulator(peak_in_least_memory, folder, tmp_path / "run", 640, settings)
    assert count == 10 and peak > 0.4 * forecast


def test_a_cpu_trains_on_32768_tokens_in_under_600_mib_of_activations(tmp_path):
    """`python -m benchmarks.long_sequences` runs this job, and holds its peak to the forecast."""
    config = copy.deepcopy(PUBLISHED["HuggingFaceTB/SmolLM2-135M-Instruct"])
    config.update({"num_hidden_layers": 4, "max_position_embeddings": 32768})
    config.save_pretrained(tmp_path)
    job = {"task": "train", "lora_rank": 16, "max_length": 32768, "batch_size": 1, "device": "cpu"}
    with pytest.raises(ShardwiseError) as refusal:
        shardwise.plan(tmp_path, **job, max_memory={"cpu": "512MiB"})
    uses = refusal.value.plan.memory_by_use["cpu"]
    assert 540 * 2**20 < uses["activations"] + uses.get("logits", 0) < 600 * 2**20


def test_a_model_that_cannot_be_tiled_is_refused_with_that_reason(checkpoint, tmp_path):
    settings = {"data": oracle.uneven_examples(False), "output_dir": tmp_path, "tile_tokens": 4}
    with pytest.raises(ShardwiseError, match="BloomForCausalLM cannot be tiled"):
        shardwise.train(model=checkpoint("bloom"), **settings)
    with pytest.raises(ShardwiseError, match="Leave out --gradient-checkpointing or --tile-tokens"):
        shardwise.train(model=checkpoint("gpt2"), gradient_checkpointing="off", **settings)
    transformers.BloomConfig().save_pretrained(tmp_path / "config")
    with pytest.raises(ShardwiseError, match="blocks cannot be tiled"):
        shardwise.plan(tmp_path / "config", task="train", max_length=16384, hardware="1GiB")
