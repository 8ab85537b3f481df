"""Duplicate rows, and held-out rows that are also trained on, are counted."""

import json

import pytest

import shardwise

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


def rows(*answers):
    return [{"id": at, "prompt": f"Say {answer[0]}", "completion": answer} for at, answer in enumerate(answers)]


@pytest.mark.parametrize(("objective", "duplicates", "shared"), [("sft", 2, 1), ("grpo", 3, 2)])
def test_data_counts_them_by_their_tokens(command, checkpoint, tmp_path, objective, duplicates, shared):
    for name, each in {"train": rows("a", "b", "a", "a", "bb", "c"), "test": rows("b", "cc", "d")}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(each))
    files = tmp_path / "train.json", tmp_path / "test.json"
    _, output, errors = command("data", *files, "--model", checkpoint("gpt2"), "--objective", objective)
    assert output.count("Rows that duplicate") == 1 and f"an earlier one: {duplicates}." in output
    assert f"Rows of test that are also in train: {shared}." in errors


def test_training_counts_a_long_row_once(checkpoint, tmp_path, caplog):
    caplog.set_level("INFO", "shardwise")
    long, other = {"text": "many blocks " * 9}, {"text": "many blocks " * 8}
    data = {"data": [long, other, long], "eval_data": [long, {"text": "New"}], "max_length": 12}
    shardwise.train(model=checkpoint("gpt2"), **data, max_steps=1, output_dir=tmp_path)
    assert "an earlier one: 1." in caplog.text and "Rows of data that are also in data: 1." in caplog.text


def test_rows_that_differ_only_in_their_id_may_fall_on_both_sides_of_a_split(checkpoint, tmp_path, caplog):
    data = {"data": rows(*"aaaaaaaa"), "validation_split_percentage": 25}
    shardwise.train(model=checkpoint("gpt2"), **data, max_steps=1, output_dir=tmp_path)
    assert "that are also in data: 2." in caplog.text
