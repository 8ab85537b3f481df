"""What the planner does with several cards, from their published figures."""

from collections import Counter

import pytest
import transformers

import shardwise
from shardwise.machine import rates
from shardwise.machine.rates import MeasuredRates, Resource
from shardwise.sizes import GIB

SIZES = {"hidden_size": 4096, "intermediate_size": 16384, "num_attention_heads": 32, "vocab_size": 4096}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """Plans for a model of 12 blocks, which takes 4.5 GiB."""
    folder = tmp_path_factory.mktemp("config")
    transformers.GPTNeoXConfig(**SIZES, num_hidden_layers=12, dtype="float16").save_pretrained(folder)
    return lambda cards, **job: shardwise.plan(folder, hardware=cards, max_length=2048, **{"dtype": "float16"} | job)


def blocks_on(plan):
    return Counter(place.computes for name, place in plan.places.items() if ".layers." in name)


def test_equal_cards_get_equal_stages_and_the_forecast_counts_on_them(plan):
    one, four = (plan(cards, task="eval", processes=1) for cards in ("A10", "4xA10"))
    assert four.kind == "split with micro-batches in flight" and set(blocks_on(four).values()) == {3}
    assert 3 < one.seconds / four.seconds < 4


def test_a_card_that_is_twice_as_fast_gets_twice_the_blocks(plan):
    assert blocks_on(plan("T4,A10", task="eval", processes=1)) == {"cuda:1": 8, "cuda:0": 4}


@pytest.mark.parametrize("job", [{"task": "generate"}, {"task": "eval"}])
def test_a_slow_card_is_left_out(plan, job):
    found = plan("RTX3060,H100", **job)
    assert blocks_on(found) == {"cuda:1": 12} and found.seconds <= plan("H100", **job).seconds


@pytest.mark.parametrize(
    ("cards", "job", "dtype", "warned"),
    [
        ("A10,T4", {}, "bfloat16", True),
        ("4GiB,T4", {"task": "eval", "processes": 1}, "bfloat16", True),
        ("A10,T4", {"device": "cuda:0"}, "bfloat16", False),
        ("A10,T4", {"device_map": {0: range(6), 1: range(6, 12)}}, "float32", True),
        ("2xT4", {}, "float32", False),
    ],
)
def test_a_card_without_bfloat16_sets_the_dtype_only_if_it_must_be_used(plan, caplog, cards, job, dtype, warned):
    found = plan(cards, dtype="auto", **job)
    assert caplog.text.count("There is no bfloat16 arithmetic on cuda:1") == warned
    assert found.seconds == plan(cards, dtype=dtype, **job).seconds


@pytest.mark.parametrize("job", [{"processes": 2}, {}])
def test_a_spare_slow_card_does_not_slow_several_processes(plan, job):
    alone, spare = (plan(cards, task="train", lora_rank=8, **job) for cards in ("2xH100", "2xH100,T4"))
    assert (spare.kind, spare.seconds) == (alone.kind, alone.seconds) and "ddp" in alone.strategy


def test_the_copy_of_a_tied_head_adds_no_parameters(tmp_path):
    transformers.GPTNeoXConfig(**SIZES, num_hidden_layers=12, tie_word_embeddings=True).save_pretrained(tmp_path)
    job = {"task": "eval", "processes": 1, "dtype": "float16"}
    one, two = (shardwise.plan(tmp_path, hardware=cards, **job) for cards in ("A10", "2xA10"))
    assert two.device_map["lm_head"] != two.device_map["gpt_neox.embed_in"] and two.parameters == one.parameters


def test_one_prompt_stays_on_one_card(plan):
    assert plan("2xH100", max_new_tokens=2000).strategy == "resident"


def test_copies_are_chosen_if_they_fit_and_otherwise_a_split(plan):
    copies, split = (plan(cards, task="eval") for cards in ("2x24GiB", "2x5GiB"))
    assert copies.strategy == "resident" and "Run it with --processes 2." in copies.notes
    assert split.kind == "split with micro-batches in flight" and "Run it with --processes 1." in split.notes


def test_training_counts_the_activations_of_every_pass_in_flight(plan):
    job = {"task": "train", "processes": 1, "gradient_checkpointing": "off", "lora_rank": 8}
    few, many = (plan("2xA100", batch_size=size, **job) for size in (4, 16))
    assert 1 < few.settings.limit.in_flight < many.settings.limit.in_flight
    assert many.memory_by_use["cuda:1"]["activations"] > 1.5 * few.memory_by_use["cuda:1"]["activations"]


@pytest.mark.parametrize(("cards", "strategy"), [("2xA100", "ddp"), ("4xRTX4090", "split"), ("4xV100", "fsdp")])
def test_training_takes_copies_a_split_or_shards_by_their_time(plan, cards, strategy):
    assert plan(cards, task="train", batch_size=32).strategy == strategy


def test_more_cards_than_a_machine_holds_are_named_by_node_and_pay_for_the_network(plan):
    one, two = (plan(f"{count}xH100", task="train", batch_size=count, processes=count) for count in (8, 16))
    assert "It takes 2 machines (node 0 from cuda:0, node 1 from cuda:8)" in " ".join(two.notes)
    assert "Run it with --processes 8." in one.notes and "--processes" not in " ".join(two.notes)
    assert "Run it as 16 processes, with torchrun or srun on those machines." in two.notes
    assert two.seconds > 3 * one.seconds and two.demand.bound(two.rates) == "the link"
    assert two.memory_by_use["cpu"]["runtime"] < 1.2 * one.memory_by_use["cpu"]["runtime"]


def test_one_process_gets_the_cards_of_one_machine(plan):
    found = plan("16xH100", max_new_tokens=2000, dtype="auto")
    assert len(found.budgets) == 8 + 1 and any("one machine" in note for note in found.notes)


def test_equal_cards_are_measured_once_and_processes_go_at_the_pace_of_the_slowest(monkeypatch):
    names, speeds = {"cuda:0": "new", "cuda:1": "old", "cuda:2": "new"}, {"cuda:0": 3.0, "cuda:1": 1.0}
    monkeypatch.setattr(rates, "model_of", names.get)
    monkeypatch.setattr(rates, "_arithmetic", lambda _linear, device, *_: speeds[device])
    alone, copies = (MeasuredRates(dict.fromkeys(names, GIB), GIB, processes=count) for count in (1, 3))
    assert [alone.of(Resource("arithmetic", each)) for each in names] == [3, 1, 3]
    assert copies.of(Resource("arithmetic", "cuda:0")) == 1
