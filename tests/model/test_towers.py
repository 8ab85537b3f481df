"""A multimodal model is opened for text. Its towers are not read, planned or trained, and exports keep them."""

import logging
import shutil
from unittest import mock

import pytest
import safetensors.torch
import transformers

import shardwise
from shardwise import ShardwiseError, compat
from tests.support import models, oracle
from tests.sweep import tiny

ROWS = oracle.uneven_examples(False, (5, 9))
LORA = {"lora_rank": 2, "max_steps": 2, "learning_rate": 0.01, "lr_scheduler_type": "constant", "merge": False}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return models.save(tiny.tiny_model("gemma3"), tmp_path_factory.mktemp("gemma3"))


def of_towers(tensors):
    return {name: each for name, each in tensors.items() if "vision_tower" in name or "multi_modal" in name}


def adapter_in(folder):
    return safetensors.torch.load_file(folder / "adapter" / "adapter_model.safetensors")


def test_towers_are_in_no_plan_and_are_never_loaded(gemma, tmp_path):
    weights = dict(tiny.loaded(gemma)[0].named_parameters())
    text = sum(each.numel() for name, each in weights.items() if name not in of_towers(weights))
    assert shardwise.plan(gemma).parameters == text < sum(each.numel() for each in weights.values())
    lm = shardwise.load(gemma, device="cpu")
    lm.score(oracle.PAIRS)
    assert sum(each.numel() for each in lm._session.root.model.parameters()) == text


def test_a_checkpoint_without_its_towers_opens(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "text")
    stored = safetensors.torch.load_file(gemma / "model.safetensors")
    text = {key: each for key, each in stored.items() if key not in of_towers(stored)}
    safetensors.torch.save_file(text, folder / "model.safetensors")
    oracle.assert_scores_alike(shardwise.load(folder), tiny.loaded(gemma)[0])


@pytest.mark.parametrize("strategy", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in ("ddp", "fsdp"))])
def test_full_training_leaves_the_towers_as_they_were(gemma, tmp_path, strategy):
    ranks = {"processes": 2, "strategy": strategy} if strategy else {}
    run = shardwise.train(model=gemma, data=ROWS, output_dir=tmp_path, **oracle.SGD, **ranks)
    oracle.assert_run_matches(run, tiny.loaded(gemma)[0], ROWS)


def test_qlora_with_new_tokens_exports_the_towers_unquantised(gemma, tmp_path):
    options = LORA | {"merge": True, "load_in_4bit": True, "eos_token": "<stop>", "max_steps": 1}
    shardwise.train(model=gemma, data=[{"text": "A few words."}], output_dir=tmp_path, **options)
    found, expected = (of_towers(tiny.loaded(each)[0].state_dict()) for each in (tmp_path / "model", gemma))
    oracle.assert_same_weights(found, expected, 0)


def test_training_says_what_it_adapts(gemma, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "shardwise"):
        targets = ["q_proj", "down_proj", "fc1"]
        shardwise.train(model=gemma, data=ROWS, output_dir=tmp_path, lora_target_modules=targets, **LORA)
    adapter = adapter_in(tmp_path)
    count = sum(each.numel() for each in adapter.values())
    assert f"LoRA adapts 6 modules (3 down_proj, 3 q_proj): {count:,} weights" in caplog.text
    assert "names fc1, which only images or audio pass through" in caplog.text
    assert len(adapter) == 12 and not of_towers(adapter)


def test_an_adapter_for_the_towers_alone_is_refused(gemma, tmp_path):
    with pytest.raises(ShardwiseError, match="only images or audio pass through"):
        shardwise.train(model=gemma, data=ROWS, output_dir=tmp_path, lora_target_modules=["fc1"], **LORA)


def test_a_run_that_adapted_towers_is_resumed_and_loaded(gemma, tmp_path):
    """Version 1 knew no towers, and gave them adapters that stayed at zero."""
    old, whole = tmp_path / "old", tmp_path / "whole"
    with mock.patch.object(compat, "tower_names", return_value=()):
        shardwise.train(model=gemma, data=ROWS, output_dir=old, **LORA | {"max_steps": 1})
        shardwise.train(model=gemma, data=ROWS, output_dir=whole, **LORA | {"max_steps": 2})
    idle = of_towers(adapter_in(old))
    assert idle and not any(each.any() for key, each in idle.items() if "lora_B" in key)
    assert shardwise.load(old / "adapter").score(oracle.PAIRS) != shardwise.load(gemma).score(oracle.PAIRS)
    shardwise.train(data=ROWS, output_dir=old, resume=True, max_steps=2)
    oracle.assert_same_weights(
        adapter_in(old), {key: each for key, each in adapter_in(whole).items() if key not in idle}
    )


@pytest.mark.parametrize(("kind", "needed"), [("pix2struct", "images"), ("kosmos-2", "images"), ("wav2vec2", None)])
def test_a_model_that_needs_more_than_text_is_refused(kind, needed, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(ShardwiseError, match=f"needs {needed}" if needed else "cannot generate text"):
        shardwise.plan(tmp_path)
