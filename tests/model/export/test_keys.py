"""An export has the keys of its base's files, and the numbers that transformers would save under them."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import shardwise
from shardwise import compat
from shardwise.formats.folder import ModelFolder
from shardwise.model.export.keys import stored_tensors
from shardwise.model.spec import from_folder, from_model
from shardwise.weights.sources import MemoryTensor
from tests.support import models, oracle


def weights(folder):
    return load_file(folder / "model.safetensors")


def rewrite(folder, tensors):
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def written(spec):
    return {key: source.read() for key, source in stored_tensors(spec, torch.float32, packed=False).items()}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in found if not torch.equal(found[key], expected[key])] == []


def doubled(spec):
    """As if every weight had been trained."""
    changed = {source: MemoryTensor(2 * source.read()) for source in spec.sources.values()}
    return replace(spec, sources={name: changed[source] for name, source in spec.sources.items()})


@pytest.mark.parametrize("apart", [True, False])
def test_a_trained_mixture_and_its_checkpoint_store_experts_as_the_base_does(apart, tmp_path):
    base = models.save(models.build("mixtral"), tmp_path / "base", save_original_format=apart)
    run = tmp_path / "run"
    shardwise.train(model=base, data=[{"text": "words"}], output_dir=run, **oracle.SGD | {"max_steps": 1})
    assert any(".w1." in key for key in weights(base)) == apart
    for folder in (run / "model", *run.glob("checkpoints/step-*")):
        assert weights(folder).keys() == weights(base).keys()
    assert not any(map(torch.equal, weights(base).values(), map(weights(run / "model").get, weights(base))))


# The ways in which transformers rearranges what it loads, apart from stacking experts.
@pytest.mark.parametrize(
    ("operation", "sources", "targets"),
    [
        (loading.Chunk(0), ["fused.weight"], ["gate_proj.weight", "up_proj.weight"]),
        (loading.Concatenate(0), ["top.weight", "bottom.weight"], ["down_proj.weight"]),
        (loading.Interleave(1), ["mixed.weight"], ["down_proj.weight"]),
        (loading.Interleave(1), ["experts.mixed"], ["experts.gate_up_proj"]),
        (loading.Transpose(1, 2), ["experts.flipped"], ["experts.gate_up_proj"]),
    ],
)
def test_other_conversions_are_undone(operation, sources, targets, tmp_path, monkeypatch):
    def mapping(*_, **__):
        return [loading.WeightConverter(list(sources), list(targets), [operation])]

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", mapping)
    monkeypatch.setattr(compat.keys, "get_model_conversion_mapping", mapping)
    base = weights(models.save(models.build("mixtral" if "experts" in sources[0] else "llama"), tmp_path))
    assert any(key.endswith(sources[0]) for key in base)
    spec = from_folder(ModelFolder(str(tmp_path)))
    assert_equal(written(spec), base)
    assert_equal(written(doubled(spec)), {key: 2 * tensor for key, tensor in base.items()})


@pytest.mark.parametrize("family", ["mixtral", "neox", "flan-t5", "marian"])
def test_a_folder_and_a_model_object_give_what_transformers_saves(checkpoint, family):
    expected = {key: 2 * tensor for key, tensor in weights(checkpoint(family)).items()}
    assert_equal(written(doubled(from_folder(ModelFolder(str(checkpoint(family)))))), expected)
    found = written(doubled(from_model(models.build(family))))
    assert_equal({key: each for key, each in found.items() if "embed_positions" not in key}, expected)


def test_keys_without_a_prefix_stay_so_until_the_head_is_stored_too(command, tmp_path):
    base = models.save(models.build("gpt2"), tmp_path / "base")
    bare = {key.removeprefix("transformer."): each for key, each in weights(base).items()}
    rewrite(base, bare := bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)})
    assert command("export", base, tmp_path / "same")[0] == 0
    assert_equal(weights(tmp_path / "same"), bare)

    settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(models.reference(base), settings)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert command("export", tmp_path / "adapter", tmp_path / "untied")[0] == 0
    assert weights(tmp_path / "untied").keys() == {"lm_head.weight", *(f"transformer.{key}" for key in bare)}
    ids = torch.arange(8)[None]
    torch.testing.assert_close(models.reference(tmp_path / "untied")(ids).logits, adapted.eval()(ids).logits)


def test_layers_that_the_model_ignores_are_kept_and_grow_with_the_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"^mtp\."])
    base = models.save(models.build("llama", vocab_size=258), tmp_path / "base")
    extra = {"mtp.norm.weight": torch.randn(32).half(), "mtp.head.weight": torch.randn(258, 32)}
    rewrite(base, weights(base) | extra)
    options = {"data": [{"text": "words"}], "lora_rank": 2, "additional_special_tokens": ["<new>"], "max_steps": 1}
    shardwise.train(model=base, output_dir=tmp_path / "run", **options)
    saved = weights(tmp_path / "run/model")
    extra["mtp.head.weight"] = torch.cat([extra["mtp.head.weight"], torch.zeros(1, 32)])
    assert_equal({key: each for key, each in saved.items() if key.startswith("mtp.")}, extra)
