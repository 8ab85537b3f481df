"""Checkpoints that hold more than a language model, or something else."""

import peft
import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from tests.support import models
from tests.support.formats import rewritten, tensors_in

PAIR = [5, 6, 7], [8, 9]


def copy_of_last_block(stored):
    return {key.replace(".3.", ".4.", 1): each + 1 for key, each in stored.items() if key.startswith("model.layers.3.")}


@pytest.mark.parametrize("family", ["deepseek-v3", "llama"])
def test_a_prediction_block_at_any_depth_loads_and_is_exported(checkpoint, command, tmp_path, family):
    plain = checkpoint(family)
    stored = tensors_in(plain)
    block = copy_of_last_block(stored) | {"model.layers.4.eh_proj.weight": torch.ones(32, 64)}
    block = block if family == "deepseek-v3" else {"model.mtp_layers.0.input_proj.weight": torch.ones(32, 64)}
    folder = rewritten(plain, tmp_path / "model", stored | block, num_nextn_predict_layers=1)
    assert shardwise.load(folder).score([PAIR]) == shardwise.load(plain).score([PAIR])
    assert command("export", folder, tmp_path / "out")[0] == 0
    exported = tensors_in(tmp_path / "out")
    assert all(torch.equal(exported[key], each) for key, each in block.items())


def test_an_ordinary_block_beyond_the_configs_depth_is_refused(checkpoint, tmp_path):
    stored = tensors_in(plain := checkpoint("deepseek-v3"))
    with pytest.raises(ShardwiseError, match=r"holds model\.layers\.4"):
        shardwise.load(rewritten(plain, tmp_path / "model", stored | copy_of_last_block(stored)))


def test_a_classifier_is_called_one(checkpoint, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint("llama"))
    named = models.save(model, tmp_path / "named")
    unnamed = rewritten(named, tmp_path / "unnamed", architectures=None)
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "adapter")
    for call, folder in ((shardwise.plan, named), (shardwise.load, unnamed), (shardwise.load, tmp_path / "adapter")):
        with pytest.raises(ShardwiseError, match="a classifier or a reward model"):
            call(folder)
