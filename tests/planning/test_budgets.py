import gc
import json
import pickle
import random
import re
import subprocess
import sys
import weakref

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.cli.main import run as run_command
from shardwise.kernels.slot_lookup import SlotLookup
from shardwise.runtime import assembly
from shardwise.sizes import MIB, parse_size
from shardwise.weights.sources import FileTensor
from tests.support import layouts, models, oracle
from tests.support.forecasts import held_to_forecast, offered_budgets
from tests.support.patches import forbidden
from tests.support.processes import measured


def test_a_budget_too_small_is_refused_before_any_weight_is_read(checkpoint, monkeypatch):
    monkeypatch.setattr(FileTensor, "rows", forbidden("a weight was read"))
    with pytest.raises(
        ShardwiseError, match=r"needs \d+ MiB on cpu .* budget is 100 MiB.\nRaise it with --max-memory cpu="
    ):
        shardwise.load(checkpoint("gpt2"), max_memory={"cpu": "100MiB"})


@pytest.mark.hub
def test_the_smallest_budget_offered_works_and_holds_for_the_whole_process():
    job = ["generate", "EleutherAI/pythia-160m", "The sky above the port was", "--device", "cpu", "--json"]
    job += ["--num-beams", "4", "--max-new-tokens", "12"]
    refused = measured(*job, "--max-memory", "cpu=100MiB")
    assert refused.status == 2
    budget = re.search(r"--max-memory cpu=(\w+)", refused.errors)[1]
    run = measured(*job, "--max-memory", f"cpu={budget}")
    assert "Plan: streamed" in run.errors
    assert 200 * MIB < run.peak <= parse_size(budget)
    prompt = [510, 8467, 1840, 253, 2245, 369]
    expected = oracle.generate(models.reference("EleutherAI/pythia-160m"), prompt, num_beams=4, max_new_tokens=12)
    assert json.loads(run.output)["completions"][0]["token_ids"] == expected[0][0]


def strategy_within(folder, budgets, job):
    """If the job is refused, it runs in the smallest budgets that the refusal offers."""
    try:
        with held_to_forecast():
            lm = shardwise.load(folder, max_memory=budgets)
            oracle.assert_generates_alike(lm, models.reference(folder), **job)
            plan = lm.plan
            oracle.assert_scores_alike(lm, models.reference(folder))
    except ShardwiseError as error:
        return strategy_within(folder, budgets | offered_budgets(error), job)
    return plan.strategy, set(plan.device_map.values())


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [
        ({"sim:1": 2 * MIB, "sim:2": 2 * MIB}, ("resident", {"sim:1"})),
        ({"sim:0": 440_000, "sim:1": 440_000}, ("split", {"sim:0", "sim:1"})),
        ({"sim:3": 370_000}, ("streamed", {"sim:3", "cpu"})),
    ],
)
def test_what_fits_stays_and_the_rest_is_streamed(simulator, checkpoint, budgets, expected):
    assert simulator(strategy_within, checkpoint("gpt2"), budgets, {"prompts": ["Hi"], "max_new_tokens": 3}) == expected


@pytest.mark.parametrize("seed", range(8))
def test_generation_and_scoring_stay_inside_their_forecast(simulator, checkpoint, seed):
    chance = random.Random(seed)
    budgets = {f"sim:{at}": chance.randrange(130_000, 570_000) for at in range(chance.randint(1, 3))}
    job = {"num_beams": chance.randint(1, 4), "max_new_tokens": chance.randint(1, 6)}
    strategy, _ = simulator(strategy_within, checkpoint(chance.choice([*models.FAMILIES, "bloom"])), budgets, job)
    assert strategy in ("resident", "split", "streamed", "split+streamed")


def with_planted_fault(folder, fault):
    options = layouts.options_for("split", folder, "sim:0", "sim:1")
    with pytest.MonkeyPatch.context() as patch:
        if fault == "beam index":
            first = torch.device("sim:0")
            patch.setattr(
                SlotLookup,
                "on",
                lambda self, device, real=SlotLookup.on: real(self, first if device.type == "sim" else device),
            )
        else:

            def to(tensor, *args, real=torch.Tensor.to, **kwargs):
                moved = real(tensor, *args, **kwargs)
                return moved * 0 if (str(tensor.device), str(moved.device)) == ("sim:1", "sim:0") else moved

            patch.setattr(torch.Tensor, "to", to)
        shardwise.load(folder, **options).generate("Hi", num_beams=2, max_new_tokens=3)


def test_a_beam_index_on_the_wrong_device_is_noticed(simulator, checkpoint):
    with pytest.raises(RuntimeError, match="same device"):
        simulator(with_planted_fault, checkpoint("gpt2"), "beam index")


def test_a_faulty_link_is_found_first(simulator, checkpoint):
    with pytest.raises(ShardwiseError, match="from sim:1 to sim:0 arrived damaged"):
        simulator(with_planted_fault, checkpoint("gpt2"), "link")


def test_the_command_runs_on_devices_without_memory_queries(simulator, checkpoint):
    job = ["generate", str(checkpoint("gpt2")), "Hi", "--max-memory", "0=370KB", "--max-memory", "1=370KB"]
    assert simulator(run_command, job) == 0


def test_opening_a_model_leaves_no_holes_in_the_heap_for_tensors_to_stay_in(tmp_path):
    transformers.GPTNeoXConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=24).save_pretrained(tmp_path)
    models.byte_tokenizer().save_pretrained(tmp_path)
    script = f"""
import torch
from shardwise.api.opening import ModelOptions, open_model
import psutil
from shardwise.machine.process import process_settings
(call := process_settings()).__enter__()
opened = open_model({str(tmp_path)!r}, ModelOptions(), weights=False)
skeletons = [opened.spec.skeleton() for _ in range(4)]
before = psutil.Process().memory_info().rss
len([torch.ones(1 << 20) for _ in range(50)])
print((psutil.Process().memory_info().rss - before) >> 20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 24


def test_a_dropped_model_is_freed_before_the_next_is_planned_and_when_training_ends(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "_LARGE", 0)
    monkeypatch.setattr(assembly, "_large_modules", modules := weakref.WeakSet())
    gc.disable()
    try:
        shardwise.load(checkpoint("gpt2"))
        count = len(modules)
        shardwise.load(checkpoint("gpt2"))
        assert len(modules) == count > 0
        shardwise.train(model=checkpoint("gpt2"), data=oracle.uneven_examples(False), output_dir=tmp_path, **oracle.SGD)
        assert not any(hasattr(each, "weight") and not each.weight.is_meta for each in modules)
    finally:
        gc.enable()


def test_a_refusal_can_be_sent_to_another_process(checkpoint):
    with pytest.raises(ShardwiseError) as caught:
        shardwise.plan(checkpoint("gpt2"), max_memory={"cpu": "10MiB"})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.fixes, copy.plan.fits) == (str(caught.value), caught.value.fixes, False)
