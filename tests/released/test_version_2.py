"""What commit f0d461a stored opens and resumes. The files in `version_2` must never change."""

import json
import os
import time
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.options.recipes import train_options
from tests.released import samples
from tests.support import models

EXTENDED = {"parts": {"max_steps": 4, "processes": 1}, "dpo": {}, "grpo": {}}


@pytest.fixture
def restored(tmp_path, monkeypatch):
    """Goes into a whole copy of a sample, and gives what that commit made of it."""

    def restore(name):
        monkeypatch.chdir(samples.restore(samples.SAMPLES / name, tmp_path / name))
        return json.loads(Path("expected.json").read_text())

    return restore


def assert_same(lines, expected):
    assert [{key: line[key] for key in old} for line, old in zip(lines, expected, strict=True)] == [
        pytest.approx(old, rel=1e-3, abs=1e-5) for old in expected
    ]


@pytest.mark.parametrize("name", EXTENDED)
def test_a_run_goes_on_as_it_would_have(name, restored):
    expected = restored(name)["resumed"]
    assert shardwise.load("run").score([("Boat", " 1")])[0].logprob < 0
    given = {"model": "base", "data": "rows.jsonl", **EXTENDED[name]}
    assert_same(shardwise.train(output_dir="run", resume=True, **given).metrics, expected)


def test_a_run_keeps_its_held_out_split_through_later_resumptions(restored):
    expected = restored("parts")["resumed"]
    shardwise.train(output_dir="run", resume=True, max_steps=3, processes=1)
    assert_same(shardwise.train(output_dir="run", resume=True, max_steps=4).metrics[-2:], expected[-2:])


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_recipe_repeats_its_run(name, restored):
    expected = restored(name)["repeated"]
    assert_same(shardwise.train("run/recipe.yaml", output_dir="again").metrics, expected)


def test_a_recipe_names_the_corrected_default_that_makes_it_differ(restored, caplog):
    restored("parts")
    shardwise.train("run/recipe.yaml", output_dir="again", processes=1, dropout=0.1)
    assert "changes dropout's masks; the held-out split does not follow --seed" in caplog.text


def test_a_recipe_keeps_the_defaults_that_it_had(restored):
    restored("dpo")
    recipe = Path("run/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("load_in_4bit: false", "load_in_4bit: true"))
    options = train_options(recipe, {})
    assert (options.quantize_experts, options.merge, options.save_dtype) == (False, True, "float32")


def test_a_model_is_checked_by_the_hash_that_was_stored(restored):
    restored("dpo")
    other = samples.base_model()
    other.transformer.h[1].mlp.c_fc.weight.data.neg_()
    models.save(other, "base")
    with pytest.raises(ShardwiseError, match="--model has other weights"):
        shardwise.train(output_dir="run", resume=True)


@pytest.mark.parametrize("edited_later", [False, True])
def test_other_examples_are_taken_only_from_files_that_are_unchanged(edited_later, restored, caplog):
    restored("dpo")
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("gone", "lost"))  # as a correction to the readers would
    os.utime(rows, (0, time.time() + (60 if edited_later else -60)))
    if edited_later:
        with pytest.raises(ShardwiseError, match=r"rows\.jsonl was written after"):
            shardwise.train(output_dir="run", resume=True)
    else:
        assert shardwise.train(output_dir="run", resume=True).metrics[-1]["step"] == 4
        assert "goes on with today's examples" in caplog.text


def resumed_job(command, name):
    """Gives the job's notes, and the tokens of each of its lines."""
    status, _, errors = command("generate", "base", "--input", "rows.jsonl", "--output", f"{name}.jsonl", "--resume")
    assert status == 0, errors
    return " ".join(errors.split()), tokens_of(map(json.loads, Path(f"{name}.jsonl").read_text().splitlines()))


def tokens_of(lines):
    return [line["completions"][0]["token_ids"] for line in lines]


def test_an_unfinished_job_goes_on_with_its_stored_settings(restored, command):
    expected = tokens_of(restored("jobs")["greedy"])
    notes, tokens = resumed_job(command, "greedy")
    assert tokens == expected and "line 3" not in notes


def test_a_job_keeps_its_lines_and_names_the_first_that_a_correction_changes(restored, command):
    expected = tokens_of(restored("jobs")["sampled"])
    notes, tokens = resumed_job(command, "sampled")
    assert tokens[:2] == expected[:2] and tokens[2:] != expected[2:] and len(tokens) == 4
    assert "a seed of its own" in notes and "line 3" in notes
