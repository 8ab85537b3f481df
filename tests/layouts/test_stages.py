"""Micro-batches in flight across a split model. The simulated streams raise if a wait is missing."""

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.planning import search
from shardwise.planning.planner import Planner
from shardwise.runtime.runner import Runner
from shardwise.sizes import MIB
from tests.support import layouts, models, oracle
from tests.support.forecasts import held_to_forecast
from tests.support.simulated import clock, generators, streams

SLOW = [clock.Speeds(arithmetic=1e5, memory=2e5, link=1e9)] * 4
"""On these, even a tiny model takes far longer to compute than to launch."""
PROMPTS = ["The sky above the port", "Was the colour", "Hi"]
PAIRS = [(f"{number} and", " the sky above" + " it" * (number % 3)) for number in range(8)]
LENGTHS = (12, 5, 12, 6)
slow = partial(pytest.param, marks=pytest.mark.slow)
FAMILIES = ["gpt2", "neox", "t5", "mixtral"]


@contextmanager
def planned():
    """Gives the plans that are made. A mixture is put in flight too, although without Triton the host routes it."""
    plans, plan, overlaps = [], Planner.plan, search.overlaps

    def noted(*arguments, **options):
        plans.append(plan(*arguments, **options))
        return plans[-1]

    def also_mixtures(facts, places):
        return overlaps(facts, places) or facts.structure.experts_per_token > 1

    with ExitStack() as patches:
        patches.enter_context(clock.planned_for(SLOW))
        patches.enter_context(mock.patch.object(Planner, "plan", noted))
        patches.enter_context(mock.patch.object(search, "overlaps", also_mixtures))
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


@pytest.mark.parametrize("family", ["neox", slow("flan-t5")])
def test_streamed_blocks_are_in_flight_too(simulator, checkpoint, family):
    (used, scoring), (_, generating) = simulator(answering, checkpoint(family), 2, True)
    assert used == 2 and scoring.in_flight > 1 and (generating.in_flight > 1 or "t5" in family)


@contextmanager
def one_generator():
    """All devices draw from it, so that a split model gets the dropout masks of a whole one."""
    own = list(generators.GENERATORS)
    generators.GENERATORS[:] = own[:1] * len(own)
    try:
        yield
    finally:
        generators.GENERATORS[:] = own


def training(folder, options, job, scratch):
    examples = oracle.uneven_examples("t5" in str(folder), LENGTHS)
    job = oracle.SGD | {"model": folder, "data": examples, "micro_batch_tokens": 12, "save_steps": 0} | job
    with planned() as plans, one_generator():
        with held_to_forecast():
            split = shardwise.train(**job, **options, output_dir=scratch / "split")
        plan = plans[-1]
        whole = shardwise.train(**job, device="sim:0", dtype="float32", output_dir=scratch / "whole")
    history = [(line["loss"], line["grad_norm"]) for line in whole.metrics]
    oracle.assert_same_training(split, history, models.reference(scratch / "whole" / "model").state_dict())
    if not job["dropout"] and "lora_rank" not in job:
        oracle.assert_run_matches(split, models.reference(folder), examples)
    return plan.strategy, plan.settings.limit.in_flight


@pytest.mark.parametrize("job", [{"dropout": 0.2, "gradient_checkpointing": "on"}, {}], ids=["dropout", "plain"])
@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize("family", ["gpt2", "neox", slow("t5"), slow("mixtral")])
@pytest.mark.covering
def test_training_gives_the_weights_of_one_device(simulator, checkpoint, family, devices, job, tmp_path):
    options = options_for(checkpoint(family), devices)
    strategy, in_flight = simulator(training, checkpoint(family), options, job, tmp_path)
    assert strategy == "split" and in_flight > 1


@pytest.mark.parametrize("family", ["neox", slow("flan-t5")])
def test_an_adapter_trains_in_flight_on_a_streamed_base(simulator, checkpoint, family, tmp_path):
    options, job = options_for(checkpoint(family), 2, True), {"lora_rank": 4, "lora_dropout": 0.2, "dropout": 0.1}
    strategy, in_flight = simulator(training, checkpoint(family), options, job, tmp_path)
    assert strategy == "split+streamed" and in_flight > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_tied_model_and_a_mixture_answer_and_train_alike_when_streamed(simulator, checkpoint, family, tmp_path):
    assert [used for used, _ in simulator(answering, checkpoint(family), 2, True)] == [2, 2]
    options, job = options_for(checkpoint(family), 2, True), {"lora_rank": 4, "lora_dropout": 0.2, "dropout": 0.1}
    assert simulator(training, checkpoint(family), options, job, tmp_path)[0] == "split+streamed"


def gain_on_the_clock(job):
    from benchmarks import stages

    timed, turns, _, _ = stages.compared(job, ["A100-40GB"] * 4)
    return turns.seconds / timed.seconds


@pytest.mark.slow
@pytest.mark.parametrize(("job", "least"), [("score", 3), ("train", 3), ("read", 2.5), ("decode", 0.999)])
def test_four_cards_gain_on_the_simulated_clock(simulator, job, least):
    assert simulator(gain_on_the_clock, job) >= least


def waits_while_scoring(folder):
    with planned():
        lm = shardwise.load(folder, **options_for(folder, 4))
        lm.score(PAIRS)
        with clock.timing(SLOW, launch=0) as timed:
            lm.score(PAIRS)
    return sum(timed.busy.values()), {where.partition(":")[0] for where in timed.waits}


@pytest.mark.parametrize("family", ["gpt2", slow("t5"), slow("mistral-window")])
def test_devices_work_side_by_side_and_the_host_waits_only_for_results(simulator, checkpoint, family):
    at_once, waits = simulator(waits_while_scoring, checkpoint(family))
    assert at_once > 1.75
    assert waits - {"compat/attention.py"} == {"runtime/runner.py"}  # There, T5 asks if any row is padded.


def captures_and_replays(folder):
    lm = shardwise.load(folder, device_map={0: [0, 1], 1: [2], 2: [3]})
    with streams.counting() as counts:
        oracle.assert_generates_alike(lm, models.reference(folder), ["Hi"], min_new_tokens=6, max_new_tokens=6)
    return counts.captures, counts.replays


@pytest.mark.parametrize("family", ["llama", "mistral-window"])
def test_each_stretch_of_a_step_is_replayed(simulator, checkpoint, family):
    captures, replays = simulator(captures_and_replays, checkpoint(family))
    assert 3 <= captures <= 12 and replays == 4 * captures


def replays_with_adapters(folder, adapter):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(models.reference(folder), config).eval()
    adapted.save_pretrained(adapter)
    lm = shardwise.load(folder, device_map={0: [0, 1], 1: [2, 3]}, lora_modules={"a": adapter})
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    with streams.counting() as counts:
        found = lm.generate([{"prompt": "Hi", "adapter": "a"}, "Ho"], **lengths)
    expected = [oracle.generate(adapted, "Hi", **lengths), oracle.generate(models.reference(folder), "Ho", **lengths)]
    oracle.assert_same_completions(found, expected)
    return counts.captures, counts.replays


def test_adapters_are_replayed_although_a_graph_ends_before_their_update(simulator, checkpoint, tmp_path):
    captures, replays = simulator(replays_with_adapters, checkpoint("llama"), tmp_path)
    assert replays == 4 * captures > 0


def without_telling_the_allocator(folder):
    with mock.patch.object(torch.Tensor, "record_stream", lambda *_: None):
        shardwise.load(folder, device_map={0: [0, 1], 1: [2, 3]}).score(PAIRS[:1])


def test_a_copy_that_the_allocator_could_reuse_is_noticed(simulator, checkpoint):
    with pytest.raises(streams.MissingWait):
        simulator(without_telling_the_allocator, checkpoint("neox"))


def after_running_out(folder, scratch):
    """The second pass of the first wave fails, when the head's copy already has a gradient."""
    examples, real, calls = oracle.uneven_examples(False, LENGTHS), Runner.score, count()

    def failing_once(*arguments):
        if next(calls) == 1:
            raise torch.OutOfMemoryError
        return real(*arguments)

    job = oracle.SGD | {"model": folder, "data": examples, "micro_batch_tokens": 12, "save_steps": 0}
    with planned() as plans, mock.patch.object(Runner, "score", failing_once):
        run = shardwise.train(**job, **options_for(folder, 2), output_dir=scratch)
    oracle.assert_run_matches(run, models.reference(folder), examples)
    return plans[-1].device_map["lm_head"], plans[-1].device_map["transformer.wte"]


@pytest.mark.shallow
def test_a_step_in_flight_begins_again_if_a_device_runs_out_of_memory(simulator, checkpoint, tmp_path):
    assert simulator(after_running_out, checkpoint("gpt2"), tmp_path) == ("sim:1", "sim:0")


def resumed(folder, scratch):
    examples = oracle.uneven_examples(False, LENGTHS)
    job = oracle.SGD | {"model": folder, "data": examples, "micro_batch_tokens": 12, "output_dir": scratch}
    with planned():
        shardwise.train(**job | {"max_steps": 1}, **options_for(folder, 2))
        shardwise.train(**job, **options_for(folder, 3), resume=True)
    _, weights = oracle.trained(models.reference(folder), examples)
    oracle.assert_same_weights(models.reference(scratch / "model").state_dict(), weights)


@pytest.mark.slow
def test_a_tied_model_resumes_on_other_devices(simulator, checkpoint, tmp_path):
    simulator(resumed, checkpoint("gpt2"), tmp_path)


def quantised_scores(folder):
    options = {"load_in_4bit": True, "dtype": "float32"}
    pairs = [(f"{number} {context}", rest) for number in range(8) for context, rest in PAIRS]
    expected = [each.logprob for each in shardwise.load(folder, device="sim:0", **options).score(pairs)]
    with planned() as plans:
        found = shardwise.load(folder, **options | options_for(folder, 2)).score(pairs)
    assert [each.logprob for each in found] == pytest.approx(expected, abs=5e-4)
    return plans[-1].settings.limit.in_flight


@pytest.mark.slow
def test_a_quantised_model_is_in_flight(simulator, checkpoint):
    assert simulator(quantised_scores, checkpoint("gpt2")) > 1


def rows_on_all_cards(scratch):
    from benchmarks.gpu import rows, shapes

    setting = shapes.Setting(scratch, "cpu", tiny=True)
    found = {name: row for name, row in rows.rows(setting).items() if name.endswith("-on-all")}
    with clock.planned_for(SLOW):
        kinds = {name: row.ours(setting, row.shape, scratch / "ours.txt").plan.kind for name, row in found.items()}
        return kinds, found["scoring-on-all"].peer(setting, "llama").plan.kind


@pytest.mark.slow
def test_the_gpu_check_has_rows_for_several_cards(simulator, tmp_path):
    kinds, peer = simulator(rows_on_all_cards, tmp_path)
    assert len(kinds) == 4 and all("in flight" in kind for kind in kinds.values()) and peer == "resident"
