"""A plan for an objective counts its second model and its sampling, and either fits or is refused."""

import json
from dataclasses import replace

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.api.opening import open_model
from shardwise.formats.folder import ModelFolder
from shardwise.model.spec import from_folder
from shardwise.options.model import ModelOptions

JOBS = {
    "dpo": {"objective": "dpo"},
    "distill": {"objective": "distill"},
    "grpo": {"objective": "grpo", "beta": 0.1, "max_completion_length": 128},
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 500 << 20)
    transformers.GPT2Config(n_layer=4).save_pretrained(tmp_path)

    def planned(objective, **others):
        teacher = {"teacher_model": tmp_path} if objective == "distill" else {}
        return shardwise.plan(tmp_path, **JOBS[objective], **teacher, max_length=64, lora_rank=4, **others)

    return planned


@pytest.mark.parametrize(
    ("objective", "mebibytes"),
    [
        *((objective, 800) for objective in JOBS),
        *(pytest.param(each, size, marks=pytest.mark.slow) for each in JOBS for size in range(600, 1500, 90)),
    ],
)
def test_a_plan_fits_or_is_refused_with_a_budget_that_does(plan, objective, mebibytes):
    try:
        found = plan(objective, max_memory=f"cpu={mebibytes}MiB")
    except ShardwiseError as refusal:
        assert not refusal.plan.fits
        found = plan(objective, max_memory=refusal.fixes[-1].split()[1])
    assert found.fits


def test_a_reference_that_fills_the_budget_before_training_leaves_the_plan_fitting(
    command, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 500 << 20)
    transformers.GPT2Config(vocab_size=512, n_embd=512, n_head=4, n_layer=12).save_pretrained(tmp_path / "large")
    spec = from_folder(ModelFolder(str(tmp_path / "large")), weights=False)
    opened = replace(open_model(checkpoint("gpt2"), ModelOptions()), spec=spec)
    monkeypatch.setattr("shardwise.api.train_setup.open_model", lambda *_, **__: opened)
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "Sky?", "chosen": " Blue", "rejected": " Green"}')
    words = ["--model", "large", "--data", tmp_path / "pairs.jsonl", "--output-dir", tmp_path / "run", "--lora-rank", 1]
    status, output, _ = command("train", *words, "--objective=dpo", "--max-memory=cpu=700MiB", "--dry-run", "--json")
    assert (status, json.loads(output)["fits"]) == (0, True)


def test_a_teacher_is_billed_from_its_config(plan):
    assert plan("distill").memory_by_use["cpu"]["teacher"] > 4 * 60_000_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "distill"}, "Give --teacher-model"),
        ({"objective": "dpo", "task": "eval"}, "--objective has no effect without --task train"),
        ({"objective": "dpo", "num_generations": 4}, "no effect with --objective dpo"),
    ],
)
def test_options_that_do_not_suit_the_objective_are_refused(checkpoint, options, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.plan(checkpoint("gpt2"), **options)
