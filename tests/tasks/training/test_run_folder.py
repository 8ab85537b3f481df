import os

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.api import train_setup
from shardwise.options.recipes import read_recipe

pytestmark = pytest.mark.shallow


@pytest.fixture
def job(checkpoint, tmp_path):
    return {"model": checkpoint("gpt2"), "data": [{"text": "words"}], "output_dir": tmp_path / "run", "device": "cpu"}


@pytest.mark.parametrize("switch", [{}, {"resume": True}, {"overwrite_output_dir": True}])
def test_a_run_that_finishes_while_another_is_tokenizing_is_left_alone(job, tmp_path, monkeypatch, switch):
    weights = []

    def slowly(*arguments, real=train_setup.training_data):
        monkeypatch.undo()
        shardwise.train(**job, save_steps=0)
        weights.append((tmp_path / "run/model/model.safetensors").read_bytes())
        return real(*arguments)

    monkeypatch.setattr(train_setup, "training_data", slowly)
    with pytest.raises(ShardwiseError, match="Another run wrote to"):
        shardwise.train(**job, **switch, learning_rate=1)
    assert weights == [(tmp_path / "run/model/model.safetensors").read_bytes()]


def test_what_a_kill_left_behind_is_cleared_and_nothing_else(job, tmp_path):
    ours = [
        "checkpoints/.step-000007.removed",
        "checkpoints/.step-000009.partial",
        ".adapter.partial",
        ".model.removed",
    ]
    shardwise.train(**job)
    for name in [*ours, ".notes.partial"]:
        (tmp_path / "run" / name / "file").mkdir(parents=True)
    shardwise.train(**job, resume=True, max_steps=2)
    assert [path.name for path in (tmp_path / "run").rglob(".*")] == [".notes.partial"]


def test_a_latin_1_file_name_reaches_the_report_and_the_recipe(job, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.txt")
    path.write_text("Some words")
    shardwise.train(**job | {"data": [path, job["data"]]}, report_to="tensorboard")
    assert "caf" in (tmp_path / "run/report.html").read_text() and (tmp_path / "run/model/README.md").exists()
    assert read_recipe(tmp_path / "run/recipe.yaml")["data"][0] == str(path)
    with pytest.raises(ShardwiseError, match="is not UTF-8"):
        shardwise.train(**job | {"output_dir": path.with_suffix("")})
