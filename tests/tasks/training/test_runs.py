import errno
import json
import random
import shutil
import signal
import time

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardwise
from shardwise import ShardwiseError
from shardwise.formats import checkpoint
from shardwise.options.recipes import read_recipe, shipped_recipes
from shardwise.runtime.trainer import Trainer
from shardwise.tasks.training.metrics import read_metrics
from tests.data.test_examples import oasst_tree
from tests.support import models, oracle
from tests.support.processes import started

pytestmark = pytest.mark.shallow


@pytest.fixture
def job(checkpoint, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": f"{at}?"}, {"role": "assistant", "content": "yes " * at}]}
        for at in range(1, 12)
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {
        "model": str(checkpoint("neox")),
        "data": str(tmp_path / "chats.jsonl"),
        "output_dir": str(tmp_path / "run"),
        "device": "cpu",
    }
    return options | {
        "max_steps": 6,
        "batch_size": 3,
        "save_steps": 2,
        "dropout": 0.1,
        "learning_rate": 0.01,
        "micro_batch_tokens": 60,
    }


def interrupted(job, after, number=signal.SIGINT):
    steps = []

    def step(*arguments, real=Trainer.step):
        steps.append(None)
        if len(steps) == after:
            signal.raise_signal(number)
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="--resume"):
        patch.setattr(Trainer, "step", step)
        shardwise.train(**job)


def assert_as_if_unbroken(run, job, tolerance=0):
    unbroken = shardwise.train(**job | {"output_dir": run.output_dir.with_name("unbroken")})
    oracle.assert_same_weights(
        *(models.reference(each.output_dir / "model").state_dict() for each in (run, unbroken)), tolerance
    )
    assert [line["step"] for line in run.metrics] == [line["step"] for line in unbroken.metrics]
    assert [line["loss"] for line in run.metrics] == pytest.approx(
        [line["loss"] for line in unbroken.metrics], abs=10 * tolerance
    )


@pytest.mark.parametrize(
    ("number", "changes"),
    [
        (signal.SIGINT, {}),
        (signal.SIGTERM, {"lora_rank": 2}),
        (signal.SIGINT, {"optimizer": "adafactor", "dtype": "float16"}),
    ],
)
def test_a_signal_saves_and_a_resumed_run_is_as_if_unbroken(job, tmp_path, number, changes):
    interrupted(job | changes, 3, number)
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == [
        "step-000002",
        "step-000003",
    ]
    assert_as_if_unbroken(shardwise.train(output_dir=job["output_dir"], resume=True), job | changes)


def test_a_run_killed_at_random_moments_is_as_if_unbroken(job, tmp_path):
    job |= {"max_steps": 20, "save_steps": 1}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    chance = random.Random(0)
    for steps in (3, 8):
        with started("train", tmp_path / "job.yaml", "--resume") as process:
            while len(read_metrics(tmp_path / "run/metrics.jsonl")) < steps and process.is_alive():
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.1))
            process.send_signal(signal.SIGKILL)
            assert process.wait().status == -signal.SIGKILL
    assert_as_if_unbroken(shardwise.train(**job, resume=True), job)


def test_a_full_disk_loses_no_checkpoint(job, monkeypatch):
    def write(path, tensors, real=checkpoint.write_safetensors):
        if "000004" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path, tensors)

    with monkeypatch.context() as patch, pytest.raises(ShardwiseError, match="No space left"):
        patch.setattr(checkpoint, "write_safetensors", write)
        shardwise.train(**job, save_total_limit=1)
    assert_as_if_unbroken(shardwise.train(**job, resume=True), job)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.state", "checkpoint.json"])
@pytest.mark.parametrize("missing", [True, False])
@pytest.mark.covering
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job, tmp_path, caplog, name, missing):
    interrupted(job, 4)
    path = tmp_path / "run/checkpoints/step-000004" / name
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.unlink() if missing else path.write_bytes(raw)
    run = shardwise.train(**job, resume=True)
    assert f"{path} is missing or damaged" in caplog.text
    assert_as_if_unbroken(run, job)


def test_resuming_from_a_named_checkpoint_into_another_folder(job, tmp_path):
    shardwise.train(**job)
    start = tmp_path / "run/checkpoints/step-000004"
    assert_as_if_unbroken(
        shardwise.train(**job | {"output_dir": tmp_path / "other"}, resume_from_checkpoint=start), job
    )


def test_each_difference_is_applied_or_refused_by_name(job, checkpoint, tmp_path, caplog):
    interrupted(job, 2)
    other = models.reference(job["model"])
    other.gpt_neox.final_layer_norm.bias.data += 1
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    refused = {
        "--batch-size was 3": {"batch_size": 4},
        "--lora-rank": {"lora_rank": 2},
        "vocabulary": {"additional_special_tokens": "<new>"},
        "--model": {"model": models.save(other, tmp_path / "other")},
        "template": {"chat_template": tmp_path / "t.jinja"},
    }
    for message, change in refused.items():
        with pytest.raises(ShardwiseError, match=message):
            shardwise.train(**job | change, resume=True)
    run = shardwise.train(**job | {"max_steps": 7, "learning_rate": 0.07}, resume=True)
    assert (run.metrics[-1]["step"], run.metrics[-1]["learning_rate"]) == (7, pytest.approx(0.01))
    assert "--max-steps was 6 and is now 7" in caplog.text
    (tmp_path / "chats.jsonl").write_text((tmp_path / "chats.jsonl").read_text().replace("yes", "yep"))
    with pytest.raises(ShardwiseError, match=r"--data \(chats\)"):
        shardwise.train(**job, resume=True)


def test_a_folder_that_holds_a_run_is_kept_unless_told(job, tmp_path):
    first = shardwise.train(**job, resume=True)
    (tmp_path / "run/notes.txt").write_text("mine")
    written = (tmp_path / "run/model/model.safetensors").stat().st_mtime_ns
    assert shardwise.train(**job, resume=True).metrics == first.metrics
    with pytest.raises(ShardwiseError, match="--overwrite-output-dir"):
        shardwise.train(**job)
    with pytest.raises(ShardwiseError, match="holds a model"):
        shardwise.train(**job | {"output_dir": job["model"]})
    with pytest.raises(ShardwiseError, match="past the 3"):
        shardwise.train(**job | {"max_steps": 3}, resume=True)
    for model in ("run", "run/model", "run/checkpoints/step-000006"):
        with pytest.raises(ShardwiseError, match="its own output would replace"):
            shardwise.train(**job | {"model": tmp_path / model}, overwrite_output_dir=True)
    assert (tmp_path / "run/model/model.safetensors").stat().st_mtime_ns == written
    assert len(shardwise.train(**job | {"max_steps": 1}, overwrite_output_dir=True).metrics) == 1
    assert (tmp_path / "run/notes.txt").exists()
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000001"]


def test_the_best_checkpoint_is_kept_and_exported(job, tmp_path):
    (tmp_path / "unlike.txt").write_text("QWERTZ ASDFGH")
    options = {
        "eval_data": tmp_path / "unlike.txt",
        "eval_steps": 1,
        "load_best_model_at_end": True,
        "save_total_limit": 1,
    }
    run = shardwise.train(**job | {"learning_rate": 0.05}, **options)
    best = min((line for line in run.metrics if "eval_loss" in line), key=lambda line: line["eval_unlike_loss"])
    assert best["step"] < 6
    assert list(checkpoint.checkpoints_in(tmp_path / "run/checkpoints")) == [best["step"], 6]
    assert shardwise.load(run.output_dir, device="cpu").perplexity("QWERTZ ASDFGH").loss == pytest.approx(
        best["eval_loss"], abs=1e-5
    )


def test_trackers_continue_the_same_run(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    job["report_to"] = "tensorboard,wandb"
    interrupted(job, 3)
    shutil.rmtree(tmp_path / "run/checkpoints/step-000003")
    time.sleep(1)  # both trackers name their files by the second
    run = shardwise.train(**job, resume=True)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(each.step, each.value) for each in events] == [
        (line["step"], pytest.approx(line["loss"])) for line in run.metrics
    ]
    parts = [path.name for path in (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")]
    assert len(parts) == 2
    assert len(set(parts)) == 1


def test_the_saved_recipe_repeats_the_run(job, command, tmp_path):
    flags = [word for name, value in job.items() if name != "batch_size" for word in (f"--{name}", value)]
    familiar = [
        "--lora-r",
        2,
        "--optim",
        "adamw_torch",
        "--activation-checkpointing",
        "--per-device-train-batch-size",
        2,
        "--gradient-accumulation-steps",
        3,
    ]
    status, _, errors = command("train", *flags, *familiar, "--data-weights", "1", "--no-merge")
    assert (status, "--batch-size 6" in errors, (tmp_path / "run/model").exists()) == (0, True, False)
    assert command("train", tmp_path / "run/recipe.yaml", "--output-dir", tmp_path / "again")[0] == 0
    first, second = ((tmp_path / name / "adapter/adapter_model.safetensors").read_bytes() for name in ("run", "again"))
    assert first == second


def test_a_dry_run_writes_nothing(job, command, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"lora_rank": 2}))
    status, output, _ = command("train", tmp_path / "job.yaml", "--lora-rank", 0, "--dry-run", "--json")
    assert (status, json.loads(output)["parameters"]) == (0, models.reference(job["model"]).num_parameters())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learnig_rate: 1", "Did you mean learning_rate"),
        ("max_steps: many", "max_steps"),
        ("max_steps: yes", "max_steps"),
        ("seed: 1\nseed: 2", "seed twice"),
        ("format_version: 3", "Upgrade"),
    ],
)
def test_a_wrong_recipe_is_refused_by_name(job, tmp_path, line, message):
    (tmp_path / "job.yaml").write_text(line)
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(tmp_path / "job.yaml", model=job["model"], data=job["data"], output_dir=job["output_dir"])


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_runs(name, tmp_path):
    family = {"cerebras": "cerebras-gpt", "gpt-j": "gptj", "gpt-neox": "neox", "laptop": "llama"}
    model = models.build(
        next(kind for start, kind in family.items() if name.startswith(start)),
        max_position_embeddings=2048,
        num_hidden_layers=1,
    )
    data = (
        [oasst_tree(letter) for letter in "abc"] if "oasst" in name else [{"text": "words " * at} for at in (1, 2, 3)]
    )
    data = [{"prompt": letter, "chosen": "b", "rejected": "c"} for letter in "abc"] if "dpo" in name else data
    run = shardwise.train(
        name,
        model=models.save(model, tmp_path / "base"),
        data=data,
        output_dir=tmp_path / "run",
        max_steps=2,
        processes=1,
        **({"lora_init": None, "lora_rank": 2} if "dpo" in name else {}),
    )
    assert [line["step"] for line in run.metrics if "loss" in line] == [1, 2]
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["learning_rate"] == float(
        read_recipe(name)["learning_rate"]
    )
    assert models.reference(tmp_path / "run/model").num_parameters() == model.num_parameters()


def test_weights_that_the_last_step_ruined_are_neither_saved_nor_exported(job, tmp_path):
    with pytest.raises(ShardwiseError, match="step 1: the loss is not finite"):
        shardwise.train(**job | {"optimizer": "sgd", "learning_rate": 1e30, "max_grad_norm": 0, "max_steps": 1})
    assert not {"model", "checkpoints"} & {path.name for path in (tmp_path / "run").iterdir()}


def test_a_users_recipe_in_the_output_folder_is_kept_and_its_batch_factors_combine(job, tmp_path):
    del job["batch_size"]
    text = yaml.safe_dump(job | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 1})
    (tmp_path / "run").mkdir()
    (tmp_path / "run/recipe.yaml").write_text(text)
    shardwise.train(tmp_path / "run/recipe.yaml", gradient_accumulation_steps=3)
    assert (tmp_path / "run/recipe.original.yaml").read_text() == text
    assert read_recipe(tmp_path / "run/recipe.yaml")["batch_size"] == 6
