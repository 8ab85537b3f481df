"""Overriding dropout changes nothing that a model computes in evaluation."""

import pytest
import torch
import transformers

import shardwise
from shardwise.formats.folder import ModelFolder
from shardwise.model.spec import from_folder
from shardwise.runtime.miniature import with_safe_dropout
from tests.support import models, oracle


@pytest.mark.parametrize(("rate", "undropped"), [(0, {"moe_token_dropout"}), (0.3, set())])
def test_a_rate_that_is_also_a_scale_is_kept_at_the_published_size(tmp_path, rate, undropped):
    transformers.NllbMoeConfig(encoder_layers=4, decoder_layers=4, num_experts=8).save_pretrained(tmp_path)
    spec = with_safe_dropout(from_folder(ModelFolder(str(tmp_path)), weights=False), rate)
    assert (spec.config.dropout, spec.config.moe_token_dropout, spec.undropped) == (rate, 0.2, undropped)


def test_without_dropout_training_computes_what_evaluation_does(tmp_path):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16, "sparse_step": 1}
    config = transformers.NllbMoeConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        vocab_size=models.VOCABULARY,
        d_model=16,
        num_experts=2,
        init_std=0.3,
    )
    model = models.save(transformers.NllbMoeForConditionalGeneration(config), tmp_path / "model")
    rows = [{"prompt": "One two", "completion": "Un deux"}]
    job = oracle.SGD | {"model": model, "data": rows, "eval_data": rows, "dropout": 0, "max_steps": 1}
    before, step, _ = shardwise.train(**job, eval_on_start=True, output_dir=tmp_path / "run").metrics
    assert step["loss"] == pytest.approx(before["eval_loss"], abs=1e-5)
