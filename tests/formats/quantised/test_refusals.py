"""Damaged checkpoints and unknown variants are refused by name."""

import json
import re

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.model.spec import from_folder
from tests.support import models
from tests.support.formats import in_words, rewritten, tensors_in

MODULE = "model.layers.1.mlp.down_proj"


def opened(folder):
    return from_folder(ModelFolder(str(folder)))


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


_DAMAGE = {
    "absent": None,
    "short": lambda tensor: tensor[:-1] if tensor.ndim else tensor.expand(2),
    "narrow": lambda tensor: tensor[..., :-1] if tensor.ndim else tensor.expand(1, 2),
    "of another dtype": lambda tensor: torch.ones(tensor.shape, dtype=torch.int16),
}


@pytest.mark.parametrize(
    "name",
    ["fp8-block", "fp8-tensor", "mxfp4", "ct-int8-zeros", "ct-int4-zeros", "ct-nvfp4", "gptq-4-act-order", "awq"],
)
@pytest.mark.parametrize("damage", _DAMAGE)
@pytest.mark.covering
def test_damage_to_any_part_of_a_matrix(published, name, damage, tmp_path):
    packed = published(name)[0]
    stored = tensors_in(packed)
    keys = [key for key in stored if re.search(r"\.1\.mlp\.(experts\.)?down_proj", key)]
    keys = [key for key in keys if not key.endswith(("bias", "input_scale"))]
    assert len(keys) > 1
    for key in keys:
        others = {each: tensor for each, tensor in stored.items() if each != key}
        damaged = others | ({key: _DAMAGE[damage](stored[key])} if _DAMAGE[damage] else {})
        with pytest.raises(ShardwiseError, match=r"layers\.1\.mlp\.(experts\.)?down_proj"):
            opened(rewritten(packed, tmp_path / key, damaged))


def test_group_indices_that_point_past_the_scales(published, tmp_path):
    packed = published("gptq-4-act-order")[0]
    stored = tensors_in(packed)
    stored[f"{MODULE}.g_idx"][5] = 3
    with pytest.raises(ShardwiseError, match="group indices are not all among its 3 groups"):
        opened(rewritten(packed, tmp_path / "damaged", stored))


def test_a_bias_that_is_not_zero_is_not_dropped(published, tmp_path):
    packed = published("gptq-4")[0]
    with pytest.raises(ShardwiseError, match=f"holds {MODULE}.bias"):
        opened(rewritten(packed, tmp_path / "damaged", tensors_in(packed) | {f"{MODULE}.bias": torch.ones(64)}))


_ROTATION = {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "quantised in HQQ, which cannot be read"),
        ("awq", {"version": "gemv"}, "AWQ with the gemv layout"),
        ("awq", {"bits": 8}, "AWQ with 8 bits"),
        ("awq", {"group_size": 64}, r"cannot be read as AWQ.*zero points have the shape"),
        ("awq", {"quant_method": "gptq"}, "cannot be read as GPTQ"),
        ("gptq-4", {"quant_method": "awq"}, "cannot be read as AWQ"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "GPTQ with the marlin layout"),
        ("gptq-4", {"bits": 5}, "GPTQ with 5 bits"),
        ("gptq-4", {"bits": 8}, "cannot be read as GPTQ"),
        ("gptq-4", {"group_size": 0}, "not valid: its group_size is 0"),
        ("gptq-4", {"dynamic": {"+:(": {}}}, "quantization_config .* is not valid"),
        ("gptq-3-act-order", {"sym": True, "meta": {"quantizer": ["gptqmodel:1.0"]}}, "older releases of GPTQModel"),
        ("fp8-block", {"fmt": "e5m2"}, "FP8 with e5m2 codes"),
        ("fp8-block", {"weight_block_size": [128, 128]}, "its scales have the shape"),
        ("fp8-block", {"weight_block_size": 128}, "quantization_config .* is not valid"),
        ("fp8-block", None, "float8_e4m3fn, and it has no quantization_config"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask sparsity"),
        ("ct-int4", {"transform_config": _ROTATION}, "hadamard transforms of its activations"),
        ("ct-int4", {"format": "marlin-24", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, "marlin-24 layout"),
        ("ct-int4", {"config_groups": {"a": 4}}, "quantization_config .* is not valid"),
    ],
)
def test_unknown_variants_and_wrong_configs(published, name, changes, message, tmp_path):
    packed = published(name)[0]
    settings = changes and settings_of(packed) | changes
    with pytest.raises(ShardwiseError, match=message):
        opened(rewritten(packed, tmp_path / "other", quantization_config=settings))


def test_what_is_not_applied_is_said(published, tmp_path, caplog):
    packed = published("ct-int4")[0]
    shardwise.load(packed)
    assert "quantises its" not in caplog.text
    scales = {f"model.layers.0.self_attn.{each}_scale": torch.ones(1) for each in "kv"}
    settings = settings_of(packed) | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    shardwise.load(rewritten(packed, tmp_path / "cache", tensors_in(packed) | scales, quantization_config=settings))
    assert caplog.text.count("quantises its KV cache as well") == 1


def test_a_model_that_another_library_holds_is_refused(published):
    packed, plain = published("gptq-4")
    model = models.reference(plain)
    model.config.quantization_config = settings_of(packed)
    with pytest.raises(ShardwiseError, match=r"(?s)loaded with GPTQ.*name or folder"):
        shardwise.load(model)


@pytest.mark.parametrize(
    ("name", "part", "neutral", "other"),
    [
        ("ct-int8", "zero_point", torch.zeros(64, 1).char(), torch.ones(64, 1).char()),
        ("ct-int4", "zero_point", torch.zeros(64, 3).char(), in_words(torch.full((3, 64), 9), 4).T),
        ("ct-nvfp4", "zero_point", *(torch.full((64, 6), each).to(torch.float8_e4m3fn) for each in (0.0, 1.0))),
        ("ct-fp8-channel", "global_scale", torch.ones(1), torch.full((1,), 2.0)),
        ("ct-mxfp4", "g_idx", torch.arange(96) // 32, torch.arange(96) % 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_that_the_scheme_lacks_is_refused_unless_it_changes_nothing(
    published, name, part, neutral, other, tmp_path
):
    packed, plain = published(name)
    stored, key = tensors_in(packed), f"{MODULE}.weight"
    found = opened(rewritten(packed, tmp_path / "neutral", stored | {f"{key}_{part}": neutral})).sources[key]
    torch.testing.assert_close(found.read(), tensors_in(plain)[key])
    with pytest.raises(ShardwiseError, match=r"zero points are not zero|global scale|activation order"):
        opened(rewritten(packed, tmp_path / "other", stored | {f"{key}_{part}": other}))
