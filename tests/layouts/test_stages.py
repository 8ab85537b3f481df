"""Micro-batches in flight across a split model. The simulated streams raise if a wait is missing."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.planning import search
from shardwise.planning.planner import Planner
from shardwise.sizes import MIB
from tests.support import layouts, models, oracle
from tests.support.forecasts import held_to_forecast
from tests.support.patches import optional
from tests.support.simulated import clock, generators, memory, streams

SLOW = [clock.Speeds(arithmetic=1e5, memory=2e5, link=1e9)] * 4
"""On these, even a tiny model takes far longer to compute than to launch."""
PROMPTS = ["The sky above the port", "Was the colour", "Hi"]
PAIRS = [(f"{number} and", " the sky above" + " it" * (number % 3)) for number in range(8)]
LENGTHS = (12, 5, 12, 6)
FAMILIES = ["gpt2", "neox", "t5", "mixtral"]


@contextmanager
def planned(speeds=SLOW):
    """Gives the plans that are made. A mixture is put in flight too, although without Triton the host routes it."""
    plans, plan, overlaps = [], Planner.plan, search.overlaps

    def noted(*arguments, **options):
        plans.append(plan(*arguments, **options))
        return plans[-1]

    def also_mixtures(facts, places):
        return overlaps(facts, places) or facts.structure.experts_per_token > 1

    with clock.planned_for(speeds), mock.patch.object(Planner, "plan", noted):
        with optional(), mock.patch.object(search, "overlaps", also_mixtures):
            yield plans


def options_for(folder, devices, streamed=False):
    """Streamed, every other block stays on the host."""
    if not streamed:
        return {"max_memory": {f"sim:{at}": 64 * MIB for at in range(devices)}, "dtype": "float32"}
    blocks = layouts.blocks_in(folder)
    stores = {name: "cpu" if at % 2 else f"sim:{at * devices // len(blocks)}" for at, name in enumerate(blocks)}
    return {"device_map": {"": "sim:0", "lm_head": stores[blocks[-2]]} | stores, "dtype": "float32"}


def devices_in(plan):
    return len({place.computes for place in plan.places.values()})


def answering(folder, devices, streamed=False):
    model = models.reference(folder)
    with planned() as plans, held_to_forecast():
        lm = shardwise.load(folder, **options_for(folder, devices, streamed))
        oracle.assert_scores_alike(lm, model, PAIRS)
        oracle.assert_generates_alike(lm, model, PROMPTS, num_beams=2, min_new_tokens=4, max_new_tokens=4)
    return [(devices_in(plan), plan.settings.limit) for plan in plans[1:]]


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_scores_and_tokens_are_those_of_one_device(simulator, checkpoint, family, devices):
    (used, scoring), (_, generating) = simulator(answering, checkpoint(family), devices)
    assert 1 < used <= devices and scoring.in_flight > 1 and generating.in_flight > 1 and generating.step_parts > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", models.FAMILIES | models.OTHERS | models.VARIANTS | models.HYBRIDS)
def test_other_architectures_answer_alike_on_several_devices(simulator, checkpoint, family):
    assert len(simulator(answering, checkpoint(family), 3)) == 2


@pytest.mark.parametrize("family", ["neox", pytest.param("flan-t5", marks=pytest.mark.slow)])
def test_streamed_blocks_are_in_flight_too(simulator, checkpoint, family):
    assert all(used == 2 and limit.in_flight > 1 for used, limit in simulator(answering, checkpoint(family), 2, True))


def training(folder, options, job, scratch):
    """All devices draw from one generator, so that a split model gets the dropout masks of a whole one."""
    examples = oracle.uneven_examples("t5" in str(folder), LENGTHS)
    job = oracle.SGD | {"model": folder, "data": examples, "micro_batch_tokens": 12, "save_steps": 0} | job
    shared = [generators.GENERATORS[0]] * 4
    with planned() as plans, mock.patch.object(generators, "GENERATORS", shared):
        with held_to_forecast():
            split = shardwise.train(**job, **options, output_dir=scratch / "split")
        plan = plans[-1]
        whole = shardwise.train(**job, device="sim:0", dtype="float32", output_dir=scratch / "whole")
    history = [(line["loss"], line["grad_norm"]) for line in whole.metrics]
    oracle.assert_same_training(split, history, models.reference(scratch / "whole" / "model").state_dict())
    if not job["dropout"] and "lora_rank" not in job:
        oracle.assert_run_matches(split, models.reference(folder), examples)
    return plan.strategy, plan.settings.limit.in_flight


@pytest.mark.parametrize("job", [{}, {"dropout": 0.2, "gradient_checkpointing": "on"}], ids=["plain", "dropout"])
@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.covering
def test_training_gives_the_weights_of_one_device(simulator, checkpoint, family, devices, job, tmp_path):
    options = options_for(checkpoint(family), devices)
    strategy, in_flight = simulator(training, checkpoint(family), options, job, tmp_path)
    assert strategy == "split" and in_flight > 1


@pytest.mark.parametrize("family", ["neox", pytest.param("flan-t5", marks=pytest.mark.slow)])
def test_an_adapter_trains_in_flight_on_a_streamed_base(simulator, checkpoint, family, tmp_path):
    options, job = options_for(checkpoint(family), 2, True), {"lora_rank": 4, "lora_dropout": 0.2, "dropout": 0.1}
    strategy, in_flight = simulator(training, checkpoint(family), options, job, tmp_path)
    assert strategy == "split+streamed" and in_flight > 1


def waits_while_scoring(folder, count):
    with planned():
        lm = shardwise.load(folder, **options_for(folder, 4))
        lm.score(PAIRS)
        with clock.timing(SLOW, launch=0) as timed:
            lm.score(PAIRS[:count])
    return sum(timed.busy.values()), {where.partition(":")[0] for where in timed.waits}


@pytest.mark.parametrize("family", ["gpt2", "t5", "mistral-window"])
def test_devices_work_side_by_side_and_the_host_waits_only_for_results(simulator, checkpoint, family):
    at_once, waits = simulator(waits_while_scoring, checkpoint(family), len(PAIRS))
    assert at_once > 1.75 and waits - {"compat/attention.py"} == {
        "runtime/runner.py"
    }  # That one asks if a row is padded.


def graphs_and_launches(folder):
    lm = shardwise.load(folder, device_map={0: [0, 1], 1: [2], 2: [3]})
    found = []
    for new in (4, 7):
        with streams.counting() as counts:
            oracle.assert_generates_alike(lm, models.reference(folder), ["Hi"], min_new_tokens=new, max_new_tokens=new)
        found.append(counts)
    return found[0].captures, found[0].replays


@pytest.mark.parametrize("family", ["llama", "mistral-window"])
def test_each_stretch_of_a_step_is_replayed(simulator, checkpoint, family):
    captures, replays = simulator(graphs_and_launches, checkpoint(family))
    assert 3 <= captures <= 12 and replays == 2 * captures


def without(folder, target, name):
    with mock.patch.object(target, name, lambda *_: None):
        shardwise.load(folder, device_map={0: [0, 1], 1: [2, 3]}).score(PAIRS[:1])


@pytest.mark.parametrize(("target", "name"), [(torch.Tensor, "record_stream")])
def test_a_copy_that_the_allocator_could_reuse_is_noticed(simulator, checkpoint, target, name):
    with pytest.raises(streams.MissingWait):
        simulator(without, checkpoint("neox"), target, name)
