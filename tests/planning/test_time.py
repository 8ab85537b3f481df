"""What a plan says about time. Whether it comes true is for `benchmarks.forecasts` to show."""

import json
import pickle
from unittest import mock

import pytest
import transformers

import shardwise
from benchmarks.plans import PUBLISHED
from shardwise import ShardwiseError
from shardwise.api.plan import forecast
from shardwise.machine import rates
from shardwise.machine.cards import CARDS, cards_in
from shardwise.machine.rates import Resource
from shardwise.options.base import parse
from shardwise.options.planning import PlanOptions
from shardwise.planning.demand import Demand
from shardwise.sizes import MIB
from tests.support import oracle


@pytest.fixture(scope="module")
def gptj(tmp_path_factory):
    PUBLISHED["EleutherAI/gpt-j-6b"].save_pretrained(folder := tmp_path_factory.mktemp("gptj"))
    return folder


def test_cards_go_by_name_in_any_spelling_and_an_unknown_one_lists_them():
    assert cards_in("2 x NVIDIA GeForce RTX 4090,h100") == (CARDS["RTX4090"], CARDS["RTX4090"], CARDS["H100"])
    with pytest.raises(ShardwiseError, match=r"known cards are T4, .*H200"):
        cards_in("2xH900")


def test_a_token_takes_at_least_the_reading_of_the_weights_and_the_bound_is_named(tmp_path, monkeypatch):
    PUBLISHED["cerebras/Cerebras-GPT-6.7B"].save_pretrained(tmp_path)  # has the fast path in every transformers
    resident, streamed = (
        shardwise.plan(tmp_path, hardware=card, max_new_tokens=100, max_length=128) for card in ("H100", "1x8GiB")
    )
    assert 1 < resident.seconds / (100 * 2 * resident.parameters / 3350e9) < 4
    assert streamed.demand.bound(streamed.rates) == "memory" and streamed.seconds > 5 * resident.seconds  # the host's
    monkeypatch.setattr("shardwise.planning.passes.Passes.best_host_rows", lambda *_: 0)
    sent = shardwise.plan(tmp_path, hardware="1x8GiB", max_new_tokens=100, max_length=128)
    assert sent.demand.bound(sent.rates) == "the link" and sent.seconds > streamed.seconds
    assert pickle.loads(pickle.dumps(resident)) == resident


def test_a_card_without_bfloat16_plans_in_float32(gptj):
    wide, narrow = (
        shardwise.plan(gptj, hardware=card).memory_by_use["cuda:0"]["cache"] for card in ("V100-32GB", "1x32GiB")
    )
    assert wide == pytest.approx(2 * narrow, rel=0.01)


def test_the_advice_is_the_change_that_saves_most(command, gptj):
    output = " ".join(command("plan", gptj, "--hardware", "1x8GiB")[1].split())
    assert "at the full length" in output and "This is an estimate" in output
    assert "With --load-in-4bit it would take" in output


def test_a_dry_run_times_all_steps_on_other_hardware(command, checkpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, oracle.uneven_examples(False))))
    job = [
        "train",
        "--model",
        checkpoint("gpt2"),
        "--data",
        tmp_path / "rows.jsonl",
        "--output-dir",
        tmp_path / "run",
        "--hardware",
        "2xH100",
        "--json",
    ]
    short, long = (
        json.loads(command(*job, "--dry-run", "--processes", 2, "--max-steps", steps)[1]) for steps in (100, 1000)
    )
    assert long["seconds"] == pytest.approx(10 * short["seconds"], rel=0.05) and "cuda:1" in long["peak_bytes"]
    status, _, errors = command(*job)
    assert (status, "Add --dry-run" in errors, (tmp_path / "run").exists()) == (2, True, False)


def test_the_other_commands_take_hardware_and_take_longer_for_more_work(command, checkpoint, tmp_path):
    def seconds(task, *words):
        plan = json.loads(command(task, checkpoint("gpt2"), *words, "--hardware", "T4", "--dry-run", "--json")[1])
        assert set(plan["device_map"].values()) == {"cuda:0"}
        return plan["seconds"]

    few, more, most = (seconds("generate", "Hi", "--max-new-tokens", count) for count in (10, 20, 30))
    assert more > few and most - more == pytest.approx(more - few, rel=0.05)
    for lines in (100, 1000):
        (tmp_path / f"{lines}.txt").write_text("The sky is blue. " * lines)
    short, long = (seconds("eval", "--text", tmp_path / f"{lines}.txt", "--batch-size", 1) for lines in (100, 1000))
    assert long == pytest.approx(10 * short, rel=0.1)


def test_a_call_measures_nothing_and_its_plan_keeps_the_time_that_it_was_given(checkpoint, monkeypatch):
    lm = shardwise.load(checkpoint("gpt2"))
    with monkeypatch.context() as patch:
        patch.setattr(rates.MeasuredRates, "of", measuring := mock.Mock(return_value=1e6))
        lm.generate("Hi", max_new_tokens=2)
        assert not measuring.called
        slow = lm.plan
        measuring.return_value = 2e6
        assert slow.seconds == pytest.approx(2 * lm.plan.seconds)


def test_the_link_works_beside_a_device_and_stages_take_turns():
    copying, multiplying = {Resource("link", "cuda:0"): 3e10}, {Resource("arithmetic", "cuda:0"): 2e14}
    assert Demand((copying, multiplying)).seconds(rates.TYPICAL) == pytest.approx(3 + 4)
    assert Demand((copying | multiplying,)).seconds(rates.TYPICAL) == pytest.approx(5)
    assert Demand((copying,), each_step=(multiplying,), steps=2).seconds(rates.TYPICAL) == pytest.approx(3 + 8)


def set_rates(monkeypatch, given):
    """The machine has these rates, and otherwise typical ones."""
    monkeypatch.setattr(rates.MeasuredRates, "of", lambda _, used: given.get(used.kind) or rates.TYPICAL.of(used))


def test_the_machines_rates_never_choose_the_size_of_a_training_pass(tmp_path, monkeypatch):
    transformers.GPT2Config(n_layer=24).save_pretrained(tmp_path)
    limits = set()
    for speed in (1e9, 1e14):
        set_rates(monkeypatch, {"arithmetic": speed})
        monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 1 << 29)
        plan = shardwise.plan(
            tmp_path, task="train", lora_rank=4, max_length=256, device="cpu", max_memory="cpu=1200MiB"
        )
        limits.add((plan.strategy, plan.settings.limit.tokens))
    assert len(limits) == 1 and limits.pop()[0] == "streamed"


def test_an_export_takes_as_long_as_writing_its_weights(command, checkpoint, tmp_path, monkeypatch):
    set_rates(monkeypatch, {"working file": 1e6})
    plan = json.loads(command("export", checkpoint("gpt2"), tmp_path / "out", "--dry-run", "--json")[1])
    assert plan["seconds"] == pytest.approx(4 * plan["parameters"] / 1e6)


ON_THE_DEVICE = [Resource(kind, "sim:0") for kind in ("memory", "link", "arithmetic")]


def measured_on_the_device():
    return [*map(rates.MeasuredRates({"sim:0": 1 << 30}, 1 << 30).of, ON_THE_DEVICE)]


def test_an_accelerator_with_room_is_measured(simulator):
    typical = map(rates.TYPICAL.of, ON_THE_DEVICE)
    assert all(0 < found != usual for found, usual in zip(simulator(measured_on_the_device), typical, strict=True))


def test_a_plan_warns_if_offloaded_state_moves_for_longer_than_it_computes(gptj):
    job = {"task": "train", "hardware": "RTX4090", "max_memory": "cpu=32GiB", "max_length": 512}
    small, large = ("".join(shardwise.plan(gptj, **job, batch_size=size).notes) for size in (1, 1024))
    assert "This will be slow" in small and "--lora-rank 16" in small and "slow" not in large.replace("slower", "")


def test_a_card_without_bfloat16_is_fast_only_in_float16(command, gptj):
    job = {"task": "train", "lora_rank": 8, "hardware": "V100-32GB", "gradient_checkpointing": "on"}
    emulated, fast = (shardwise.plan(gptj, **job, dtype=dtype) for dtype in ("bfloat16", "float16"))
    assert emulated.seconds > 2 * fast.seconds and "no bfloat16" in "".join(emulated.notes)
    assert "--dtype float16" in forecast(gptj, parse(PlanOptions, job), advises=True).advice
    chosen, alone = shardwise.plan(gptj, hardware="T4,H100", device="cuda:1"), shardwise.plan(gptj, hardware="H100")
    assert chosen.seconds == pytest.approx(alone.seconds)


@pytest.mark.parametrize(
    ("options", "note"),
    [({"max_memory": "cuda:0=200GiB"}, "more than that card has"), ({"device": "cpu"}, "uses none")],
)
def test_options_that_do_not_suit_the_cards_are_named(gptj, options, note):
    assert note in "".join(shardwise.plan(gptj, hardware="RTX3060", **options).notes)


def test_plan_takes_the_faster_number_of_processes(gptj):
    one, two, chosen = (
        shardwise.plan(gptj, task="train", hardware="2x80GiB", processes=count).seconds for count in (1, 2, None)
    )
    assert chosen == one < two


@pytest.mark.parametrize(("disk", "drafts"), [(1.7e9, True), (1.2e10, False)])
def test_auto_drafts_when_the_forecast_is_shorter_with_a_draft(tmp_path, monkeypatch, disk, drafts):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    transformers.GPTNeoXConfig(**sizes, dtype="float16").save_pretrained(tmp_path)
    given = {"arithmetic": 2.2e11, "memory": 1.8e10, "launches": 4e5, "pages": 3e9}
    set_rates(monkeypatch, given | {"weight files": disk})
    monkeypatch.setattr(rates.MeasuredRates, "is_cached", lambda *_: False)
    monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 512 * MIB)
    budget = {"cpu": (512 + 640) * MIB}
    found = shardwise.plan(tmp_path, device="cpu", max_memory=budget, max_length=96, max_new_tokens=64).settings.limit
    assert (found.draft is not None and found.draft.kind == "self") == drafts
