"""Checkpoints in the layout of NVIDIA's Model Optimizer, packed here from the format's definition."""

import json
import re

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.model.spec import from_folder
from tests.formats.quantised.test_reading import assert_priced_alike, assert_same_numbers
from tests.support import models, oracle
from tests.support.formats import fp8, rewritten, tensors_in

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nvfp4(weight, factor=None):
    factor = weight.abs().max() / (6 * 448) if factor is None else factor
    blocks = weight.unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6 / factor).to(torch.float8_e4m3fn)
    steps = (scales.float() * factor)[..., None]
    codes = ((blocks / steps)[..., None] - _E2M1).abs().argmin(-1)
    pairs = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(-2).byte()
    parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.ones(())}
    return parts, (_E2M1[codes] * steps).flatten(-2)


PACKERS = {
    "NVFP4": nvfp4,
    "FP8": lambda weight: fp8(weight, (0, 0), scale="weight_scale", shape=(), input_scale=torch.ones(())),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda weight: fp8(weight, (1, 0), scale="weight_scale", shape=(-1,)),
    "fp8_pb_wo": lambda weight: fp8(weight, (128, 128), scale="weight_scale", shape=(-1, 1, 1, 1)),
}


def checkpoint_of(plain, root, kind_of, **config):
    stored, numbers = tensors_in(plain), tensors_in(plain)
    for key in [key for key in stored if re.search(r"(proj|w\d)\.weight", key) and kind_of(key)]:
        parts, numbers[key] = PACKERS[kind_of(key)](stored.pop(key))
        stored |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    stored |= {f"model.layers.0.self_attn.{each}_proj.{each}_scale": torch.ones(()) for each in "kv"}
    return rewritten(plain, root / "packed", stored, **config), rewritten(plain, root / "plain", numbers)


@pytest.mark.parametrize("kind", PACKERS)
def test_experts_and_excluded_modules(published, kind, tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": kind, "ignore": ["lm_head", "model.layers.1.self_attn*"]}
    packed, plain = checkpoint_of(
        published("fp8-block", "mixtral")[1],
        tmp_path,
        lambda key: "1.self_attn" not in key and kind,
        quantization_config=settings,
    )
    assert sum(bool(each.packed_bytes) for each in assert_same_numbers(packed, plain).values()) == 8
    assert_priced_alike(packed, tmp_path)
    assert from_folder(ModelFolder(str(packed))).not_applied == (None if kind == "fp8_pb_wo" else "activations")


def test_a_mixture_of_formats_that_only_its_own_file_describes(published, tmp_path, command):
    def kind_of(key):
        return "FP8" if "attn" in key else "NVFP4"

    packed, plain = checkpoint_of(published("fp8-block")[1], tmp_path, kind_of)
    layers = {key.removesuffix(".weight"): {"quant_algo": kind_of(key)} for key in tensors_in(plain) if "proj" in key}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    for options in ({}, {"device_map": {"": "disk"}}):
        oracle.assert_scores_within_rounding(shardwise.load(packed, **options), models.reference(plain))
    status, _, notes = command("generate", packed, "The sky", "--max-new-tokens", 2)
    assert status == 0 and "activations and KV cache" in " ".join(notes.split())
    assert command("export", packed, tmp_path / "out")[0] == 0
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(plain))


@pytest.mark.parametrize("layout", ["FP8", "in, out", "two factors"])
def test_stacked_experts(layout, tmp_path):
    plain = models.save(
        models.build("llama4", intermediate_size=64, num_local_experts=4, moe_layers=[0]), tmp_path / "a"
    )
    stored, numbers = tensors_in(plain), tensors_in(plain)
    for key in [key for key in stored if ".experts." in key]:
        stack = stored.pop(key).mT
        if layout == "FP8":
            codes = (stack * 100).to(torch.float8_e4m3fn)
            parts, values = {"weight": codes, "weight_scale": torch.tensor(0.01)}, codes.float() * 0.01
        elif layout == "in, out":
            parts, values = nvfp4(stack)
        else:
            factors = torch.tensor([0.002, 0.003])
            parts, values = nvfp4(stack, factors.repeat_interleave(stack.shape[1] // 2)[:, None])
            parts["weight_scale_2"] = factors.expand(4, 2)
        parts = {name: each.mT if each.ndim == 3 and layout != "two factors" else each for name, each in parts.items()}
        stored |= {key: parts.pop("weight")} | {f"{key}_{name}": each for name, each in parts.items()}
        numbers[key] = values.mT
    settings = {"quant_algo": "FP8" if layout == "FP8" else "NVFP4", "quant_library": "modelopt"}
    packed = rewritten(plain, tmp_path / "packed", stored, quantization_config=settings)
    assert_same_numbers(packed, rewritten(plain, tmp_path / "plain", numbers))


def test_what_cannot_be_read_is_refused(published, tmp_path):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    packed, _ = checkpoint_of(published("fp8-block")[1], tmp_path, lambda _: "NVFP4", quantization_config=settings)
    with pytest.raises(ShardwiseError, match="the W4A8_AWQ algorithm"):
        shardwise.load(rewritten(packed, tmp_path / "awq", quantization_config=settings | {"quant_algo": "W4A8_AWQ"}))
    fewer = {key: each for key, each in tensors_in(packed).items() if not key.endswith("up_proj.weight_scale_2")}
    with pytest.raises(ShardwiseError, match=r"lacks .*weight_scale_2"):
        shardwise.load(rewritten(packed, tmp_path / "fewer", fewer))
