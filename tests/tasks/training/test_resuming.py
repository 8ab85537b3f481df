"""What a resumed run keeps, and which other models it refuses."""

import json

import peft
import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.options.recipes import train_options
from tests.support import models

ROWS = [{"prompt": f"Boat {number}", "chosen": " is in.", "rejected": " sank."} for number in range(4)]


@pytest.fixture
def job(checkpoint, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"text": f"Boat {number} is in."}) + "\n" for number in range(4)))
    return {"model": str(checkpoint("llama")), "data": str(data), "output_dir": str(tmp_path / "run")}


def test_a_resumed_run_keeps_each_option_that_is_not_given(job, tmp_path):
    shardwise.train(**job, max_steps=1, batch_size=2, lora_rank=2, learning_rate=0.5, lr_scheduler_type="constant")
    assert shardwise.train(**job, resume=True, max_steps=2).metrics[-1]["learning_rate"] == 0.5
    elsewhere = {"output_dir": tmp_path / "other", "resume_from_checkpoint": tmp_path / "run/checkpoints/step-000001"}
    options = train_options(None, elsewhere | {"num_train_epochs": 3})
    assert (options.lora_rank, options.batch_size, options.max_steps) == (2, 2, None)
    assert train_options(None, elsewhere | {"num_train_epochs": 1}).max_steps is None
    with pytest.raises(ShardwiseError, match="holds no run to resume"):
        shardwise.train(output_dir=tmp_path / "mistyped", resume=True)


def test_what_was_in_memory_must_be_given_again(job):
    shardwise.train(**job, max_steps=1, eval_data=[{"text": "Boat 9 is in."}])
    with pytest.raises(ShardwiseError, match=r"given eval_data as <list in memory>.*Give it again"):
        shardwise.train(**job, resume=True, max_steps=2)


@pytest.mark.parametrize("role", ["model", "ref_model"])
def test_an_adapter_that_was_trained_again_is_another_model(role, job, tmp_path):
    def write_adapter():
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        peft.get_peft_model(models.reference(job["model"]), config).save_pretrained(tmp_path / "adapter")

    settings = job | {role: str(tmp_path / "adapter"), "data": ROWS, "objective": "dpo"}
    write_adapter()
    shardwise.train(**settings, max_steps=1)
    write_adapter()
    with pytest.raises(ShardwiseError, match=r"cannot be resumed: (--model|the teacher or the \w+) has other weights"):
        shardwise.train(**settings, max_steps=2, resume=True)


def test_a_quantised_base_with_other_matrices_is_another_model(job, tmp_path):
    model = models.build("llama")
    job |= {"model": models.save(model, tmp_path / "base"), "load_in_4bit": True, "lora_rank": 2, "merge": False}
    shardwise.train(**job, max_steps=1)
    model.model.layers[1].mlp.up_proj.weight.data.neg_()
    models.save(model, tmp_path / "base")
    with pytest.raises(ShardwiseError, match="--model has other weights"):
        shardwise.train(**job, max_steps=2, resume=True)
