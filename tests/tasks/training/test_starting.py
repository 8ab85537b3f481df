"""What a run takes from the adapter that it starts from, and what it says about its schedule."""

import pytest
import yaml
from safetensors.torch import load_file, save_file

import shardwise
from tests.support import oracle
from tests.support.quantised import NF4

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]

JOB = oracle.SGD | {"data": [{"text": "Some words"}], "save_steps": 0}


@pytest.mark.parametrize("base", [{}, NF4])
def test_an_adapter_to_start_from_names_the_model(checkpoint, tmp_path, base):
    model = {"model": checkpoint("llama"), "lora_rank": 2} | base
    whole = shardwise.train(**JOB | {"max_steps": 2}, **model, merge=False, output_dir=tmp_path / "whole")
    first = shardwise.train(**JOB | {"max_steps": 1}, **model, merge=False, output_dir=tmp_path / "first")
    more = {"lora_init": first.output_dir, "merge": False, "resume": True, "output_dir": tmp_path / "second"}
    second = shardwise.train(**JOB | {"max_steps": 1}, **more)
    assert second.metrics[0]["loss"] == pytest.approx(whole.metrics[1]["loss"], abs=1e-5)
    assert yaml.safe_load((second.output_dir / "recipe.yaml").read_text())["model"] == str(model["model"])


def test_an_adapter_to_start_from_is_read_as_one_that_is_opened(checkpoint, tmp_path):
    """These keys lack the name of the inner model, and the matrices for o_proj are no target."""
    job = JOB | {"model": checkpoint("llama"), "merge": False, "max_steps": 1}
    first = shardwise.train(**job, lora_rank=2, lora_target_modules=["q_proj"], output_dir=tmp_path / "first")
    expected = shardwise.train(**job, lora_init=first.output_dir, output_dir=tmp_path / "expected")
    path = first.output_dir / "adapter" / "adapter_model.safetensors"
    tensors = {key.replace("model.model.", "model."): each for key, each in load_file(path).items()}
    save_file(tensors | {key.replace("q_proj", "o_proj"): each.clone() for key, each in tensors.items()}, path)
    found = shardwise.train(**job, lora_init=first.output_dir, output_dir=tmp_path / "found")
    assert found.metrics[0]["loss"] == expected.metrics[0]["loss"] != first.metrics[0]["loss"]


def test_a_warm_up_that_outlasts_the_run_gets_a_note(checkpoint, tmp_path, caplog):
    shardwise.train(**JOB, model=checkpoint("gpt2"), output_dir=tmp_path, warmup_steps=100)
    assert "--warmup-steps 100 lasts for all of the run's 2 steps" in caplog.text
