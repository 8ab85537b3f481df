"""Each objective gives the same run in every layout, and resumes exactly."""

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
from tests.layouts.training.test_distributed import assert_same_run
from tests.support import layouts, models, oracle
from tests.support.quantised import NF4
from tests.tasks.training.objectives.jobs import OBJECTIVES, job, remainders

pytestmark = pytest.mark.shallow

LORA = {"lora_rank": 2, "lora_alpha": 16}
STREAMED = {"device_map": {"": "disk"}}
each_objective = pytest.mark.parametrize("objective", OBJECTIVES)


def trained(settings, folder):
    return shardwise.train(**settings, output_dir=folder)


@each_objective
@pytest.mark.parametrize(
    ("family", "kind", "layout"),
    [
        ("gpt2", {}, {"micro_batch_tokens": 1, "gradient_checkpointing": "on"}),
        ("neox", {}, STREAMED),
        ("llama", LORA, STREAMED),
        ("llama", LORA | NF4, STREAMED),
        ("t5", {}, {"micro_batch_tokens": 1}),
        pytest.param("qwen3.5", LORA, STREAMED, marks=pytest.mark.slow),
        pytest.param("mixtral", LORA, STREAMED, marks=pytest.mark.slow),
        pytest.param("mistral-window", {}, {"micro_batch_tokens": 1}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.steps_only
def test_passes_and_streaming_change_nothing(checkpoint, tmp_path, objective, family, kind, layout):
    settings = job(objective, checkpoint(family), tmp_path, family, **kind)
    expected = trained(settings, tmp_path / "plain")
    assert expected.metrics[0]["grad_norm"] > 0
    assert_same_run(trained(settings | layout, tmp_path / "other"), expected, 1e-4)


@pytest.mark.parametrize(
    ("objective", "strategy"), [*((each, "ddp") for each in OBJECTIVES), ("dpo", "fsdp"), ("distill", "fsdp")]
)
def test_ranks_change_nothing(two, checkpoint, tmp_path, objective, strategy):
    settings = job(objective, checkpoint("gpt2"), tmp_path, batch_size=2)  # the second step leaves a rank idle
    found = two(shardwise.train, **settings, strategy=strategy, output_dir=tmp_path / "two")
    assert_same_run(found, trained(settings, tmp_path / "one"), 1e-4)


@each_objective
@pytest.mark.steps_only
def test_on_simulated_devices(simulator, checkpoint, tmp_path, objective):
    settings = job(objective, checkpoint("gpt2"), tmp_path, dtype="float32")
    split = {"device": None} | layouts.options_for("split", checkpoint("gpt2"), "sim:0", "sim:1")
    assert_same_run(
        simulator(trained, settings | split, tmp_path / "split"), trained(settings, tmp_path / "host"), 1e-4
    )


@each_objective
def test_a_resumed_run_is_the_unbroken_one(checkpoint, tmp_path, objective):
    settings = job(
        objective,
        checkpoint("gpt2"),
        tmp_path,
        batch_size=2,
        max_steps=4,
        optimizer="adamw",
        learning_rate=1e-3,
        dtype="bfloat16",
    )
    whole = trained(settings, tmp_path / "whole")
    trained(settings | {"max_steps": 2}, tmp_path / "parts")
    parts = trained(settings | {"resume": True}, tmp_path / "parts")
    oracle.assert_same_weights(*(models.reference(run.output_dir / "model").state_dict() for run in (parts, whole)), 0)
    title = {"dpo": "Reward accuracy", "distill": "Loss", "grpo": "Completion length"}[objective]
    assert title in (parts.output_dir / "report.html").read_text()


def test_a_reward_that_fails_stops_the_run_with_a_checkpoint(checkpoint, tmp_path):
    settings, calls = job("grpo", checkpoint("gpt2"), tmp_path, eval_data=()), []

    def flaky(completion_ids, modulus):
        calls.append(None)
        return [1 / (len(calls) - 2) * each for each in remainders(completion_ids, modulus)]

    with pytest.raises(ShardwiseError, match=r"after step 1, which is saved: .* flaky raised ZeroDivisionError"):
        trained(settings | {"reward_funcs": flaky}, tmp_path / "run")
    run = trained(settings | {"resume": True}, tmp_path / "run")
    kept = [json.loads(line) for line in (run.output_dir / "completions.jsonl").read_text().splitlines()]
    assert [line["step"] for line in kept] == [1, 1, 2, 2]
    assert all(line["best"]["reward"] >= line["worst"]["reward"] and "completion" in line["best"] for line in kept)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [float('nan')] * len(completions)", "nan, which is not finite"),
        ("return 1", "must give a list of 9 numbers"),
        ("return (", "cannot be loaded: it raised SyntaxError"),
    ],
)
def test_a_bad_reward_is_named(checkpoint, tmp_path, body, message):
    (tmp_path / "rewards.py").write_text(f"def score(completions, **others):\n    {body}\n")
    with pytest.raises(ShardwiseError, match=message):
        trained(
            job("grpo", checkpoint("gpt2"), tmp_path, reward_funcs=f"{tmp_path}/rewards.py:score"), tmp_path / "run"
        )


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("dpo", {"objective": "sft", "beta": None}, "needs --objective dpo"),
        ("dpo", {"beta": 0}, "would learn nothing"),
        ("dpo", {"data": [{"text": "a"}]}, "make no pair"),
        ("dpo", {"router_aux_loss_coef": 1}, "reads a prompt once"),
        ("distill", {"teacher_model": None}, "go together"),
        ("distill", {"additional_special_tokens": "<new>"}, "does not know the token <new>"),
        ("grpo", {"strategy": "fsdp"}, "samples from whole weights"),
        ("grpo", {"max_completion_length": 4096}, "no room for a prompt"),
        ("grpo", {"reward_funcs": "rewards"}, "names no function"),
    ],
)
def test_what_cannot_work_is_refused_before_the_folder_is_made(checkpoint, tmp_path, objective, changes, message):
    with pytest.raises(ShardwiseError, match=message):
        trained(job(objective, checkpoint("gpt2"), tmp_path) | changes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rewards_may_be_asynchronous_and_equal_ones_get_a_note(checkpoint, tmp_path, caplog):
    (tmp_path / "r.py").write_text("async def one(completions):\n    return [1] * len(completions)\n")
    both = f"{tmp_path}/r.py:one,{tmp_path}/r.py:one"
    run = trained(job("grpo", checkpoint("gpt2"), tmp_path, reward_funcs=both), tmp_path / "run")
    assert (run.metrics[0]["reward"], caplog.text.count("teaches nothing")) == (2, 1)


def test_a_teacher_gets_only_the_memory_that_training_leaves(command, checkpoint, tmp_path, monkeypatch):
    transformers.GPT2Config(vocab_size=models.VOCABULARY).save_pretrained(tmp_path / "teacher")
    teacher = replace(
        open_model(checkpoint("gpt2"), ModelOptions()),
        spec=from_folder(ModelFolder(str(tmp_path / "teacher")), weights=False),
    )
    monkeypatch.setattr("shardwise.api.train_setup.open_related", lambda *_, **__: (teacher.spec, teacher.tokenizer))
    monkeypatch.setattr("shardwise.machine.devices.resident_memory", lambda: 500 << 20)
    (tmp_path / "rows.jsonl").write_text('{"text": "Some words"}')
    words = [
        "--data",
        tmp_path / "rows.jsonl",
        "--objective",
        "distill",
        "--teacher-model",
        "large",
        "--max-memory",
        "cpu=800MiB",
    ]
    plan = json.loads(
        command(
            "train", "--model", checkpoint("gpt2"), *words, "--output-dir", tmp_path / "run", "--dry-run", "--json"
        )[1]
    )
    assert plan["fits"] and plan["peak_bytes"]["cpu"] > 750 << 20
