"""A wrong option gets our own sentence, on the command line, in a recipe and in Python."""

import re

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.errors import did_you_mean
from shardwise.options.recipes import train_options
from tests.support.patches import forbidden

JOB = {"model": "m", "data": "d", "output_dir": "o"}


@pytest.fixture
def recipe(tmp_path):
    def call(text):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return train_options(tmp_path / "job.yaml", JOB)

    return call


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("max_memory", "4GB", "Write each budget as DEVICE=SIZE, such as cpu=4GB or cuda:0=4GB."),
        ("optim", "paged_adamw_8bit", "Use adamw, adafactor or sgd."),
        ("report_to", "mlflow", "Use tensorboard or wandb."),
        ("strategy", "fspd", "Use auto, ddp, fsdp or deepspeed. Did you mean fsdp?"),
        ("gradient_checkpointing", "maybe", "Use true, false, auto, on or off."),
        ("batch_size", "0", "Give a number of at least 1."),
        ("batch_size", "2.5", "Give a whole number."),
        ("max_steps", "many", "Give a whole number."),
        ("adam_beta1", "1", "Give a number below 1"),
        ("learning_rate", "inf", "Give a finite number."),
    ],
)
def test_a_wrong_value_gets_the_same_remedy_everywhere(command, recipe, name, value, remedy):
    status, _, errors = command("train", f"--{name.replace('_', '-')}={value}")
    assert status == 2 and f"cannot be '{value}'. {remedy}" in errors
    for attempt in (lambda: recipe(f"{name}: {value}"), lambda: shardwise.train(**JOB, **{name: value})):
        with pytest.raises(ShardwiseError, match=re.escape(remedy)):
            attempt()


def test_only_a_misspelling_gets_a_suggestion(command):
    known = ["warmup_steps", "eval_steps", "strategy", "max_length", "per_device_train_batch_size", "learning_rate"]
    for word in ("warmup_ratio", "logging_steps", "eval_strategy", "min_length", "per_device_eval_batch_size"):
        assert not did_you_mean(word, known)
    for word, meant in {"lerning_rate": "learning_rate", "max_seq_length": "max_length"}.items():
        assert did_you_mean(word, known) == f" Did you mean {meant}?"
    assert "Did you mean" not in command("train", "--logging-steps", 1)[2]
    assert "Did you mean --max-steps?" in command("train", "--max-step", 1)[2]
    assert 'Did you mean "train"?' in command("trian")[2]


def test_help_splits_no_flag_at_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = command("train", "--help")[1].split()
    assert {"--validation-split-percentage", "--no-bnb-4bit-use-double-quant", "--per-device-train-batch-size"} <= {
        *words
    }


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 9}x]\n" for at in range(6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data: " + "[" * 600 + "]" * 600, "nested too deeply"),
        ("data: &a [*a]", "nested too deeply"),
        (BOMB, "values, which is the limit"),
        ("#" * (1 << 20) + "\nseed: 1", "over 1 MiB"),
        ("max_memory: {cpu: 1GiB, cpu: 2GiB}", "cpu twice"),
        ("max_steps: 1:30", "whole number"),
        ("run_name: 3.50", "put it in quotes"),
        ("seed: 1".encode("utf-16-le"), "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_recipe_that_could_be_misread_is_refused(recipe, text, cause):
    with pytest.raises(ShardwiseError, match=cause):
        recipe(text)


def test_a_recipes_values_are_read_as_typed(recipe):
    options = recipe("seed: 010\nrun_name: 2024-01-02\nno_merge: 'false'\nformat_version: '1'")
    assert (options.seed, options.run_name, options.merge) == (10, "2024-01-02", True)


@pytest.mark.parametrize("text", ['{"a":' * 5000 + "0" + "}" * 5000, '{"0": {"a": 1}}', '{"cpu": [[0]]}'], ids=len)
def test_a_nested_device_map_is_refused(checkpoint, tmp_path, text):
    (tmp_path / "map.json").write_text(text)
    with pytest.raises(ShardwiseError, match=r"not a device map|map\.json.* cannot be read"):
        shardwise.load(checkpoint("gpt2"), device_map=tmp_path / "map.json")


def test_a_recipe_with_too_many_values_is_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("yaml.compose", forbidden("it was parsed"))
    (tmp_path / "r.yaml").write_text("run_name: [" + "a," * 300_000 + "]")
    with pytest.raises(shardwise.ShardwiseError, match="over 100,000 values"):
        shardwise.train(tmp_path / "r.yaml")


def test_two_ways_of_naming_columns_may_not_disagree(checkpoint, command, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    flags = ["--dataset-text-field", "prompt", "--columns", "prompt=prompt"]
    status, _, errors = command("data", tmp_path / "a.jsonl", "--model", checkpoint("gpt2"), *flags)
    assert (status, "--dataset-text-field and --columns" in errors) == (2, True)
