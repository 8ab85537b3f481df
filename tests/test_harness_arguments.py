"""The `hf` back end's arguments that say which model is meant, and what the results record of it."""

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from shardwise import ShardwiseError
from shardwise.harness import ShardwiseLM
from tests.support import models
from tests.support.hub import NAME, mock_hub


def logprob(lm):
    return pytest.approx(lm.loglikelihood([Instance("loglikelihood", {}, ("The sky is", " blue"), 0)])[0][0], abs=1e-4)


def test_a_subfolder_is_read_locally_or_from_the_hub_and_the_commit_is_recorded(tmp_path, monkeypatch):
    root = models.save(models.build("gpt2"), tmp_path / "root")
    (models.save(models.build("llama"), root / "step[1]") / "optimizer.pt").write_text("large")
    arguments = {"subfolder": "step[1]", "softmax_dtype": "float32", "device": "cpu"}
    theirs, local = (kind(str(root), **arguments) for kind in (HFLM, ShardwiseLM))
    expected = logprob(theirs).expected
    assert expected == logprob(local) and local.get_model_info()["model_sha"] == ""
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        commit = hub.push(root)
        lm = ShardwiseLM(NAME, revision="main", **arguments)
        assert expected == logprob(lm)
        assert lm.get_model_info() == {
            "model_num_parameters": theirs.model.num_parameters(),
            "model_dtype": "torch.float32",
            "model_revision": "main",
            "model_sha": commit,
        }
        assert not [*(tmp_path / "cache").rglob("optimizer.pt"), *(tmp_path / "cache").glob("*/*/*/*.safetensors")]
        assert ShardwiseLM(NAME).get_model_info()["model_sha"] == commit
        with pytest.raises(ShardwiseError, match="no subfolder step2"):
            ShardwiseLM(NAME, subfolder="step2")


def test_a_backend_that_is_not_the_models_is_refused(checkpoint):
    with pytest.raises(ShardwiseError, match="causal model"):
        ShardwiseLM(str(checkpoint("gpt2")), backend="seq2seq")


def test_a_built_model_is_scored_as_it_is_at_each_request():
    model, tokenizer = models.build("llama"), models.byte_tokenizer()
    logprob(lm := ShardwiseLM(model, tokenizer=tokenizer))
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    assert logprob(lm).expected == logprob(ShardwiseLM(model, tokenizer=tokenizer))
