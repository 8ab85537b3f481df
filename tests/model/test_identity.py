"""One identity tells models apart, for training runs, generation jobs and the harness's cache."""

import json
import shutil

import peft
import pytest
import safetensors.torch

from shardwise.api.opening import open_model
from shardwise.model import identity
from shardwise.model.identity import difference, model_identity
from shardwise.options.model import ModelOptions
from shardwise.weights.sources import FileTensor
from tests.support import formats, mixtures, models


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    """A tiny model is then sampled as the largest ones are."""
    monkeypatch.setattr(identity, "_ROWS_IN_ALL", 1)


def identity_of(model, **options):
    opened = open_model(model, ModelOptions(**options), None if hasattr(model, "exists") else models.byte_tokenizer())
    return json.loads(json.dumps(model_identity(opened.spec, opened.tokenizer)))


def edited(folder, target, ending, change):
    """A copy in which the last tensor whose key has this ending is changed."""
    tensors = {key: each.clone() for key, each in formats.tensors_in(folder).items()}
    change(tensors[max(key for key in tensors if key.endswith(ending))])
    safetensors.torch.save_file(tensors, shutil.copytree(folder, target) / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_a_model_is_the_same_in_other_shards_and_in_memory(kind, tmp_path):
    folder = mixtures.folder(kind)
    built = models.reference(folder)
    for other in (built, models.save(built, tmp_path, max_shard_size="20KB")):
        assert difference(identity_of(folder), identity_of(other)) is None


@pytest.mark.parametrize("ending", ["lm_head.weight", "embed_tokens.weight", "norm.weight"])
def test_one_number_of_the_head_the_embedding_or_a_vector_counts(ending, checkpoint, tmp_path):
    other = edited(checkpoint("llama"), tmp_path / "other", ending, lambda tensor: tensor[5].view(-1)[-1:].add_(1))
    assert difference(identity_of(checkpoint("llama")), identity_of(other)) == "other weights"


@pytest.mark.parametrize("options", [{}, {"load_in_4bit": True}])
def test_one_expert_counts(options, tmp_path):
    folder = mixtures.folder("qwen3_moe")
    other = edited(folder, tmp_path / "other", "experts.3.up_proj.weight", lambda tensor: tensor[1:-1].neg_())
    assert difference(identity_of(folder, **options), identity_of(other, **options)) == "other weights"


@pytest.mark.parametrize("name", [name for name in formats.FORMATS if name.startswith(("gptq", "awq"))][::3])
def test_the_codes_of_a_packed_matrix_count(name, tmp_path):
    folder = formats.published(tmp_path, name)[0]
    other = edited(folder, tmp_path / "other", "qweight", lambda tensor: tensor[1:-1].bitwise_not_())
    assert difference(identity_of(folder), identity_of(other)) == "other weights"


def test_one_number_of_an_adapter_counts(checkpoint, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(models.reference(checkpoint("llama")), config)
    model.save_pretrained(tmp_path / "first")
    next(each for name, each in model.named_parameters() if "lora_B" in name).data[2, 1] += 1
    model.save_pretrained(tmp_path / "second")
    assert difference(identity_of(tmp_path / "first"), identity_of(tmp_path / "second")) == "other weights"


def test_the_config_and_the_tokenizer_count(checkpoint, tmp_path):
    before = identity_of(checkpoint("llama"))
    other = identity_of(models.save(models.build("llama", rms_norm_eps=0.5), tmp_path))
    assert difference(before, other) == "another config (rms_norm_eps was 1e-06 and is 0.5)"
    tokenizer = models.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    assert difference(other, identity_of(tmp_path)) == "another tokenizer"


def test_a_setting_that_another_transformers_adds_does_not_count(checkpoint):
    before = identity_of(checkpoint("llama"))
    now = before | {"config": before["config"] | {"added": 1}}
    assert difference(before, now) is not None
    assert difference(before, now | {"transformers": "9.0"}) is None


def test_only_a_few_rows_of_a_matrix_are_read(checkpoint, monkeypatch):
    whole, rows = [], FileTensor.rows
    monkeypatch.setattr(FileTensor, "rows", lambda self, *span: whole.append(self.shape) or rows(self, *span))
    identity_of(checkpoint("llama"))
    assert {shape[0] for shape in whole if len(shape) == 2} == {models.VOCABULARY}
