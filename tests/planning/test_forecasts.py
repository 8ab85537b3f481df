import json
import random
import shlex
from unittest import TestCase, mock

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.model import structure
from shardwise.sizes import GIB
from shardwise.weights import sources
from tests.support import models, oracle
from tests.support.forecasts import held_to_forecast, offered_budgets
from tests.support.processes import measured
from tests.support.simulated import memory


@pytest.fixture(scope="module")
def neox_20b(tmp_path_factory):
    """A config and nothing else. The library's defaults are that model's."""
    folder = tmp_path_factory.mktemp("neox-20b")
    transformers.GPTNeoXConfig(dtype="float16").save_pretrained(folder)
    return folder


def test_a_20b_model_is_planned_from_its_config_in_little_memory(neox_20b):
    done = measured("plan", neox_20b, "--task", "train", "--hardware", "8xH100", "--max-length", 2048, "--json")
    plan = json.loads(done.output)
    assert (done.status, plan["fits"], plan["parameters"], plan["strategy"]) == (0, True, 20_554_567_680, "fsdp")
    assert all(16 * plan["parameters"] / 8 < plan["peak_bytes"][f"cuda:{at}"] < 80 * GIB for at in range(8))
    assert done.peak < GIB or torch.version.cuda  # a CUDA build is larger than that by itself


def test_what_does_not_fit_is_offered_lora_in_a_command_that_runs(command, neox_20b):
    status, output, errors = command(
        "plan", neox_20b, "--task", "train", "--hardware", "2x24GiB", "--processes", 2, "--max-memory", "cpu=128GiB"
    )
    assert (status, "does not fit" in output, "--lora-rank 16 (" in errors) == (2, True, True)
    status, output, _ = command(*shlex.split(errors.split("For example: shardwise ")[1]))
    assert (status, "does not fit" not in output, "rejected" in output) == (0, True, True)


def test_the_cache_does_not_spill_to_keep_blocks_that_the_host_computes_as_fast(neox_20b):
    plan = shardwise.plan(neox_20b, hardware="2xT4", dtype="float16", max_memory={"cpu": "32GiB"})
    assert plan.host_rows and not plan.spills


def test_fewer_beams_are_offered_if_that_is_enough(command, neox_20b):
    no_room_to_spill = "--max-memory", "cpu=3GiB", "--max-memory", "disk=1MiB"
    status, _, errors = command("plan", neox_20b, "--hardware", "8GiB", "--num-beams", 16, *no_room_to_spill)
    assert (status, "--num-beams 8" in errors) == (2, True)
    assert command(*shlex.split(errors.split("For example: shardwise ")[1]))[0] == 0


def test_the_device_map_is_one_that_transformers_accepts(checkpoint, neox_20b):
    assert set(shardwise.plan(neox_20b, hardware="2x24GiB").device_map.values()) == {"cuda:0", "cuda:1"}
    device_map = shardwise.plan(checkpoint("bart"), device="cpu").device_map
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint("bart"), device_map=device_map)
    oracle.assert_same_weights(model.state_dict(), models.reference(checkpoint("bart")).state_dict())


@pytest.mark.parametrize("task", ["generate", "train"])
@pytest.mark.parametrize("family", [*models.FAMILIES, "gemma2-soft-caps", "bloom", "bart"])
@pytest.mark.covering
def test_the_forecast_is_traced(checkpoint, family, task):
    assert shardwise.plan(checkpoint(family), task=task, device="cpu").traced


def trained_within(folder, scratch, budgets, lengths, job):
    """If the job is refused, it runs in the smallest budgets that the refusal offers."""
    examples = oracle.uneven_examples(models.reference(folder).config.is_encoder_decoder, lengths)
    try:
        with held_to_forecast() as peaks:
            shardwise.train(model=folder, data=examples, output_dir=scratch, max_memory=budgets, **oracle.SGD | job)
    except ShardwiseError as error:
        return trained_within(folder, scratch, offered_budgets(error), lengths, job)
    return peaks


@pytest.mark.parametrize("seed", range(8))
def test_training_stays_inside_its_forecast(simulator, checkpoint, tmp_path, seed):
    chance = random.Random(seed)
    folder = checkpoint(chance.choice([*models.FAMILIES, "bloom"]))
    budgets = {f"sim:{at}": chance.randrange(100_000, 2_500_000) for at in range(chance.randint(1, 3))}
    lengths = [chance.randint(4, 90) for _ in range(3)]
    job = {"optimizer": chance.choice(["sgd", "adamw"]), "lora_rank": chance.choice([0, 4]), "save_steps": 0}
    assert simulator(trained_within, folder, tmp_path, budgets, lengths, job | {"dropout": chance.choice([0, 0.1])})


def served(folder, prompts, job):
    with held_to_forecast(traced=True) as peaks:
        lm = shardwise.load(folder, device="sim:0")
        lm.generate(prompts, **job) if job else lm.score([(ids[:1], ids[1:]) for ids in prompts])
    return peaks


ONE_PASS = {"micro_batch_tokens": 9999, "gradient_checkpointing": "off", "max_steps": 1}
LONG = [[2 + (at + row) % 250 for at in range(90)] for row in range(8)]
# Each job is dominated by one item of the forecast: the model, its changes, and the work.
DOMINATED = {
    "weights": (
        "llama",
        {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 12},
        [[5]],
        {"max_new_tokens": 2},
    ),
    "cache": (
        "gpt2",
        {"num_hidden_layers": 12, "max_position_embeddings": 999},
        [[5], [6]],
        {"max_new_tokens": 900, "stop": tuple(map(chr, range(1, 256)))},
    ),
    "fallback's cache": (
        "bloom",
        {"num_hidden_layers": 16},
        [[5], [6], [7], [8]],
        {"max_new_tokens": 90, "min_new_tokens": 90},
    ),
    "temporaries": ("neox", {"intermediate_size": 1024, "num_hidden_layers": 2}, LONG, {}),
    "logits": ("neox", {"vocab_size": 8000, "hidden_size": 8, "num_hidden_layers": 1}, LONG, {}),
    "activations": ("llama", {}, [90] * 8, ONE_PASS),
    "recomputation": ("llama", {"num_hidden_layers": 8}, [90] * 8, ONE_PASS | {"gradient_checkpointing": "on"}),
    "optimizer": ("gpt2", {"hidden_size": 64, "num_hidden_layers": 6}, [4], {"optimizer": "adamw"}),
}


@pytest.mark.parametrize("item", DOMINATED)
def test_each_item_of_the_forecast_is_close_to_what_is_measured(simulator, tmp_path, item):
    """With little to spare, so that an item which was understated could not hide behind the others."""
    family, changes, work, job = DOMINATED[item]
    folder = models.save(models.build(family, **changes), tmp_path / "model")
    if isinstance(work[0], int):
        peaks = simulator(trained_within, folder, tmp_path / "run", {"sim:0": GIB}, work, job | {"save_steps": 0})
    else:
        peaks = simulator(served, folder, work, job)
    peak, forecast = peaks["sim:0"]
    assert peak <= forecast < 1.6 * peak


def trained_from_the_host(folder, scratch):
    job = ONE_PASS | {"lora_rank": 1, "dtype": "bfloat16", "device_map": {"": "cpu"}, "device": "sim:0"}
    with mock.patch.object(sources, "TILE_BYTES", 32768), mock.patch.object(structure, "TILE_BYTES", 32768):
        return trained_within(folder, scratch, {"sim:0": GIB}, [90] * 8, job | {"save_steps": 0})


def test_the_forecast_covers_the_sum_over_a_streamed_matrixs_tiles(simulator, tmp_path):
    folder = models.save(models.build("neox", intermediate_size=1024, num_hidden_layers=1), tmp_path / "model")
    peak, forecast = simulator(trained_from_the_host, folder, tmp_path / "run")["sim:0"]
    assert peak <= forecast < 1.6 * peak


def trained_with_less_than_promised(folder, scratch):
    examples = oracle.uneven_examples(False, [60] * 4)
    with memory.limited({"sim:0": 900_000}), TestCase().assertLogs("shardwise") as logs:
        run = shardwise.train(model=folder, data=examples, output_dir=scratch, max_memory={"sim:0": GIB}, **oracle.SGD)
    oracle.assert_run_matches(run, models.reference(folder), examples)
    return " ".join(logs.output)


def test_a_step_that_runs_out_of_memory_is_retried_in_smaller_passes(simulator, checkpoint, tmp_path):
    assert "ran out of memory" in simulator(trained_with_less_than_promised, checkpoint("neox"), tmp_path)


def served_by_less_than_promised(folder):
    with memory.limited({"sim:0": 300_000}):
        lm, model = shardwise.load(folder, max_memory={"sim:0": GIB}), models.reference(folder)
        oracle.assert_generates_alike(lm, model, num_beams=2, max_new_tokens=3)
        oracle.assert_scores_alike(lm, model, [("a" * 50, "b")])
        assert "".join(lm.stream("a" * 60, max_new_tokens=5)) == lm.generate("a" * 60, max_new_tokens=5)[0][0].text
        short = lm.plan.strategy
    for _ in range(16):
        lm.score([("a", "b")])
    return short, lm.plan.budgets["sim:0"]


def test_generation_and_scoring_plan_again_when_memory_runs_out_and_recover_when_it_is_back(simulator, checkpoint):
    assert simulator(served_by_less_than_promised, checkpoint("gpt2")) == ("streamed", GIB)
