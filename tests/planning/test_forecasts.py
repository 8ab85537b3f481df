import gc
import json
import random
import re
import shlex

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.sizes import GIB, parse_size
from tests.support import models, oracle
from tests.support.processes import measured


@pytest.fixture(scope="module")
def neox_20b(tmp_path_factory):
    """A config and nothing else. The library's defaults are that model's."""
    folder = tmp_path_factory.mktemp("neox-20b")
    transformers.GPTNeoXConfig(dtype="float16").save_pretrained(folder)
    return folder


def test_a_20b_model_is_planned_from_its_config_in_little_memory(neox_20b):
    done = measured("plan", neox_20b, "--task", "train", "--hardware", "8x80GiB", "--max-length", 2048, "--json")
    plan = json.loads(done.output)
    assert (done.status, plan["fits"], plan["parameters"], plan["strategy"]) == (0, True, 20_554_567_680, "fsdp")
    assert all(16 * plan["parameters"] / 8 < plan["peak_bytes"][f"cuda:{at}"] < 80 * GIB for at in range(8))
    assert done.peak < GIB or torch.version.cuda  # a CUDA build is larger than that by itself


def test_what_does_not_fit_is_offered_lora_in_a_command_that_runs(command, neox_20b):
    status, output, errors = command(
        "plan", neox_20b, "--task", "train", "--hardware", "1x24GiB", "--max-memory", "cpu=64GiB"
    )
    assert (status, "does not fit" in output, "--lora-rank 16 (streamed)" in errors) == (2, True, True)
    status, output, _ = command(*shlex.split(errors.split("For example: shardwise ")[1]))
    assert (status, "cpu to cuda:0" in output, "rejected" in output) == (0, True, True)


def test_fewer_beams_are_offered_if_that_is_enough(command, neox_20b):
    status, _, errors = command("plan", neox_20b, "--hardware", "8GiB", "--num-beams", 16)
    assert (status, "--num-beams 8" in errors) == (2, True)
    assert command(*shlex.split(errors.split("For example: shardwise ")[1]))[0] == 0


def test_the_device_map_is_one_that_transformers_accepts(checkpoint, neox_20b):
    assert set(shardwise.plan(neox_20b, hardware="2x24GiB").device_map.values()) == {"cuda:0", "cuda:1"}
    device_map = shardwise.plan(checkpoint("bart"), device="cpu").device_map
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint("bart"), device_map=device_map)
    oracle.assert_same_weights(model.state_dict(), models.reference(checkpoint("bart")).state_dict())


@pytest.mark.parametrize("task", ["generate", "train"])
@pytest.mark.parametrize("family", [*models.FAMILIES, "gemma2-soft-caps", "bloom", "bart"])
def test_the_forecast_is_traced(checkpoint, family, task):
    assert shardwise.plan(checkpoint(family), task=task, device="cpu").traced


def trained_within(folder, scratch, budgets, capacities, job):
    from tests.support import simulated

    gc.collect()
    simulated.reset(capacities or budgets)
    model = models.reference(folder)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder, job.pop("lengths"))
    try:
        run = shardwise.train(model=folder, data=examples, output_dir=scratch, max_memory=budgets, **oracle.SGD | job)
    except ShardwiseError as error:
        return {device: parse_size(size) for device, size in re.findall(r"--max-memory (sim:\d)=(\w+)", str(error))}
    finally:
        simulated.reset()
    if not job:
        oracle.assert_run_matches(run, model, examples)
    return len(run.metrics)


@pytest.mark.parametrize("seed", range(10))
def test_training_that_the_plan_says_fits_never_runs_out_of_memory(simulator, checkpoint, tmp_path, seed, capfd):
    chance = random.Random(seed)
    folder = checkpoint(chance.choice([*models.FAMILIES, "bloom"]))
    budgets = {f"sim:{at}": chance.randrange(100_000, 2_500_000) for at in range(chance.randint(1, 3))}
    job = {"lengths": [chance.randint(4, 90) for _ in range(4)], "optimizer": chance.choice(["sgd", "adamw"])}
    job |= {"lora_rank": chance.choice([0, 4]), "dropout": chance.choice([0, 0.1])}
    outcome = simulator(trained_within, folder, tmp_path, budgets, None, job)
    if isinstance(outcome, dict):  # refused, with the smallest budgets that work
        outcome = simulator(trained_within, folder, tmp_path, outcome, None, job)
    assert outcome == 2
    assert "ran out" not in capfd.readouterr().err


def test_a_step_that_runs_out_of_memory_is_retried_in_smaller_pieces(simulator, checkpoint, tmp_path):
    job = {"lengths": [60] * 8}
    assert simulator(trained_within, checkpoint("neox"), tmp_path, {"sim:0": GIB}, {"sim:0": 900_000}, job) == 2


def served_by_less_than_promised(folder):
    from tests.support import simulated

    gc.collect()
    simulated.reset({"sim:0": 230_000})
    try:
        lm, model = shardwise.load(folder, max_memory={"sim:0": GIB}), models.reference(folder)
        oracle.assert_generates_alike(lm, model, num_beams=2, max_new_tokens=3)
        oracle.assert_scores_alike(lm, model, [("a" * 50, "b")])
        assert "".join(lm.stream("a" * 60, max_new_tokens=5)) == lm.generate("a" * 60, max_new_tokens=5)[0][0].text
        return lm.plan.strategy
    finally:
        simulated.reset()


def test_generation_and_scoring_plan_again_when_memory_runs_out(simulator, checkpoint):
    assert simulator(served_by_less_than_promised, checkpoint("gpt2")) == "streamed"
