"""What a plan says about time. Whether it comes true is for `benchmarks.forecasts` to show."""

import json
import pickle

import pytest
import torch
import transformers

import shardwise
from benchmarks.plans import PUBLISHED
from shardwise import ShardwiseError
from shardwise.machine import rates
from shardwise.machine.cards import CARDS, cards_in
from shardwise.machine.host import resident_memory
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


def test_a_token_takes_at_least_the_reading_of_the_weights_and_the_bound_is_named(tmp_path):
    PUBLISHED["cerebras/Cerebras-GPT-6.7B"].save_pretrained(tmp_path)  # has the fast path in every transformers
    resident, streamed = (
        shardwise.plan(tmp_path, hardware=card, max_new_tokens=100, max_length=128) for card in ("H100", "1x8GiB")
    )
    assert 1 < resident.seconds / (100 * 2 * resident.parameters / 3350e9) < 4
    assert (streamed.clock.bound, streamed.seconds > 5 * resident.seconds) == ("link", True)
    assert pickle.loads(pickle.dumps(resident)).seconds == resident.seconds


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


@pytest.mark.parametrize("words", [["generate", "Hi"], ["eval", "--text", __file__]])
def test_the_other_commands_take_hardware(command, checkpoint, words):
    plan = json.loads(command(words[0], checkpoint("gpt2"), *words[1:], "--hardware", "T4", "--dry-run", "--json")[1])
    assert plan["seconds"] > 0 and set(plan["device_map"].values()) == {"cuda:0"}


def test_nothing_is_measured_until_a_time_is_wanted(checkpoint, monkeypatch):
    asked = []
    monkeypatch.setattr(rates, "_arithmetic", lambda *_: asked.append(None) or 1e11)
    lm = shardwise.load(checkpoint("gpt2"))
    lm.generate("Hi", max_new_tokens=2)
    assert not asked
    assert lm.plan.seconds > 0 and asked


def test_the_machines_rates_never_choose_the_size_of_a_training_pass(tmp_path, monkeypatch):
    transformers.GPT2Config(n_layer=24).save_pretrained(tmp_path)
    limits = set()
    for speed in (1e9, 1e14):
        monkeypatch.setattr(rates.MeasuredRates, "arithmetic", lambda *_, speed=speed: speed)
        monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 1 << 29)
        plan = shardwise.plan(
            tmp_path, task="train", lora_rank=4, max_length=256, device="cpu", max_memory="cpu=1200MiB"
        )
        limits.add((plan.strategy, plan.settings.limit.tokens))
    assert len(limits) == 1 and limits.pop()[0] == "streamed"


def test_an_export_has_a_time(command, checkpoint, tmp_path):
    assert json.loads(command("export", checkpoint("gpt2"), tmp_path / "out", "--dry-run", "--json")[1])["seconds"] > 0


def measured_on_the_device():
    measured = rates.MeasuredRates(lambda: None, {"sim:0": 1 << 30}, 1 << 30)
    return measured.memory("sim:0"), measured.link("sim:0"), measured.arithmetic("sim:0", torch.float32)


def test_an_accelerator_with_room_is_measured(simulator):
    typical = (
        rates.TYPICAL.memory("sim:0"),
        rates.TYPICAL.link("sim:0"),
        rates.TYPICAL.arithmetic("sim:0", torch.float32),
    )
    assert all(0 < found != usual for found, usual in zip(simulator(measured_on_the_device), typical, strict=True))


def test_a_card_without_bfloat16_is_fast_only_in_float16(command, gptj):
    job = {"task": "train", "lora_rank": 8, "hardware": "V100-32GB", "gradient_checkpointing": "on"}
    emulated, fast = (shardwise.plan(gptj, **job, dtype=dtype) for dtype in ("bfloat16", "float16"))
    assert emulated.seconds > 2 * fast.seconds and "no bfloat16" in "".join(emulated.notes)
    assert "--dtype float16" in shardwise.plan(gptj, **job).clock.advice()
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


@pytest.mark.parametrize(("disk", "drafts"), [(2.8e9, True), (2e10, False)])
def test_auto_drafts_when_the_forecast_is_shorter_with_a_draft(tmp_path, monkeypatch, disk, drafts):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    transformers.GPTNeoXConfig(**sizes, dtype="float16").save_pretrained(tmp_path)
    given = {"arithmetic": 2.2e11, "memory": 1.8e10, "storage": disk, "calls": 4e5, "fresh_pages": 3e9, "is_cold": True}
    for name, rate in given.items():
        monkeypatch.setattr(rates.MeasuredRates, name, lambda *_, rate=rate: rate)
    budget = {"cpu": resident_memory() + 640 * MIB}
    found = shardwise.plan(tmp_path, device="cpu", max_memory=budget, max_length=96, max_new_tokens=64).settings.limit
    assert (found.draft is not None and found.draft.kind == "self") == drafts
