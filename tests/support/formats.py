"""Tiny checkpoints in each published format, and beside each the plain checkpoint that it stands for.

None of this uses shardwise. transformers and compressed-tensors pack and dequantise their own formats. GPTQ and AWQ are
packed here a bit at a time, and `test_packers.py` holds that to their libraries.
"""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import safetensors.torch
import torch
import transformers

from tests.support import models

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_MATRIX = re.compile(r"\.\d+\..*(proj|\.w[123]|dense\w*|query_key_value|c_attn|c_fc)\.weight$")


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def rewritten(folder, target, tensors=None, **settings):
    """A copy with other tensors, or with more in its config.json."""
    shutil.copytree(folder, target)
    if tensors is not None:
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return target


def fp8(weight, block=(32, 32), scale_fmt="float", scale="weight_scale_inv", shape=None, **others):
    """Padding makes the last blocks short, as DeepSeek's are."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    rows, columns = weight.shape[-2:]
    block = block[0] or rows, block[1] or columns
    quantiser = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt))
    padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    codes, scales = Fp8Quantize(quantiser).convert({"x.weight": padded}).values()
    numbers = Fp8Dequantize(quantiser)._dequantize_one(codes, scales.float(), torch.float32)
    parts = {"weight": codes[..., :rows, :columns], scale: scales if shape is None else scales.reshape(shape)}
    return parts | others, numbers[..., :rows, :columns]


def random_integers(weight, bits, group, ordered=False):
    """Codes, zero points, scales and each column's group, for a matrix that is about as large as this one."""
    rows, columns = weight.shape
    group = columns if group == -1 else group
    groups = (torch.randperm(columns) if ordered else torch.arange(columns)) // group
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(2**bits, (rows, -(-columns // group)))
    scales = ((torch.rand(zeros.shape) + 0.5) * 0.4 / 2**bits).half()
    return SimpleNamespace(
        codes=codes,
        zeros=zeros,
        scales=scales,
        groups=groups.int(),
        numbers=(codes - zeros[:, groups]) * scales[:, groups].float(),
    )


def in_words(codes, bits):
    """Each row as a stream of bits, the lowest first."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1)
    return (stream.view(len(codes), -1, 32) << torch.arange(32)).sum(2).int()


def gptq_parts(drawn, bits, version):
    zeros = in_words(drawn.zeros.T, bits)
    if version == 1:
        ones = in_words(torch.ones_like(drawn.zeros.T), bits)
        zeros = in_words(drawn.zeros.T - 1, bits) if bits == 3 else zeros - ones
    return {"qweight": in_words(drawn.codes, bits).T, "qzeros": zeros, "scales": drawn.scales.T, "g_idx": drawn.groups}


def awq_parts(drawn):
    def interleaved(codes):
        return in_words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(drawn.codes), "qzeros": interleaved(drawn.zeros), "scales": drawn.scales.T}


def _gptq(bits, group, ordered=False, version=1):
    def pack(weight):
        drawn = random_integers(weight, bits, group, ordered)
        return gptq_parts(drawn, bits, version) | {"bias": torch.zeros(len(weight))}, drawn.numbers

    layout = "gptq" if version == 1 else "gptq_v2"
    settings = {"bits": bits, "group_size": group, "desc_act": ordered, "sym": False, "checkpoint_format": layout}
    return {"quant_method": "gptq", **settings}, pack


def _awq():
    def pack(weight):
        drawn = random_integers(weight, 4, 32)
        return awq_parts(drawn), drawn.numbers

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, pack


def _fp8(settings, **how):
    return {"quant_method": "fp8"} | settings, partial(fp8, **how)


def _compressed(preset, layout, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format, scheme.weights = layout, type(scheme.weights)(**scheme.weights.model_dump() | changes)
    weights, compressor = scheme.weights, BaseCompressor.get_value_from_registry(layout)

    def pack(weight):
        rows, columns = weight.shape
        height, width = weights.block_structure or (1, weights.group_size or columns)
        blocks = weight.view(rows // height, height, -1, width)
        low, high = weight.aminmax() if weights.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
        state = {"weight_global_scale": generate_gparam(*weight.aminmax())} if "nvfp4" in layout else {}
        scale, zero = calculate_qparams(low, high, weights, *state.values())
        parts = compressor.compress(
            state | {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        if scheme.input_activations and not scheme.input_activations.dynamic:
            parts["input_scale"] = torch.ones(1)
        return parts, _decompressed(compressor, parts, scheme)

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head"], format=layout, quantization_status="compressed"
    )
    return json.loads(config.model_dump_json()), pack


def _decompressed(compressor, parts, scheme):
    """In float32. For 4-bit floats the library's `decompress` would round to bfloat16, so these are its steps."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    if "nvfp4" not in scheme.format:
        return compressor.decompress(parts, scheme)["weight"].float()
    rows, size = parts["weight_packed"].shape
    codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * size, dtype=torch.float32)
    scales, divisor = parts["weight_scale"].float(), parts["weight_global_scale"]
    return dequantize(codes, scales, args=scheme.weights, global_scale=divisor, dtype=torch.float32)


_STATIC = {"input_scale": torch.ones(())}
FORMATS = {
    "fp8-block": partial(_fp8, {"weight_block_size": [32, 32], "activation_scheme": "dynamic"}),
    "fp8-short-blocks": partial(_fp8, {"weight_block_size": [48, 64]}, block=(48, 64)),
    "fp8-exponents": partial(_fp8, {"weight_block_size": [32, 32]}, scale_fmt="ue8m0", scale="scale"),
    "fp8-tensor": partial(
        _fp8, {"activation_scheme": "static"}, block=(0, 0), scale="weight_scale", shape=(), **_STATIC
    ),
    "fp8-fbgemm": partial(_fp8, {"quant_method": "fbgemm_fp8"}, block=(1, 0), scale="weight_scale"),
    "ct-fp8-channel": partial(_compressed, "FP8_DYNAMIC", "float-quantized"),
    "ct-fp8-tensor": partial(_compressed, "FP8", "float-quantized"),
    "ct-fp8-block": partial(_compressed, "FP8_BLOCK", "float-quantized", block_structure=[16, 32]),
    "ct-mxfp8": partial(_compressed, "MXFP8A16", "mxfp8-quantized"),
    "ct-int8": partial(_compressed, "W8A8", "int-quantized"),
    "ct-int8-zeros": partial(_compressed, "W8A8", "int-quantized", symmetric=False),
    "ct-int8-packed": partial(_compressed, "W8A16", "pack-quantized", group_size=None, strategy="channel"),
    "ct-int4": partial(_compressed, "W4A16", "pack-quantized", group_size=32),
    "ct-int4-zeros": partial(_compressed, "W4A16_ASYM", "pack-quantized", group_size=32),
    "ct-int4-tensor": partial(_compressed, "W4A16_ASYM", "pack-quantized", group_size=None, strategy="tensor"),
    "ct-int5-zeros": partial(_compressed, "W4A16_ASYM", "pack-quantized", group_size=16, num_bits=5),
    "ct-nvfp4": partial(_compressed, "NVFP4A16", "nvfp4-pack-quantized"),
    "ct-mxfp4": partial(_compressed, "MXFP4A16", "mxfp4-pack-quantized"),
    "gptq-4": partial(_gptq, 4, 32),
    "gptq-4-act-order": partial(_gptq, 4, 32, ordered=True),
    "gptq-4-v2-short-groups": partial(_gptq, 4, 64, version=2),
    "gptq-2": partial(_gptq, 2, 16),
    "gptq-3-act-order": partial(_gptq, 3, 32, ordered=True),
    "gptq-3-v2": partial(_gptq, 3, 32, version=2),
    "gptq-8-channel": partial(_gptq, 8, -1),
    "awq": _awq,
}


def _packed(plain, root, name):
    settings, pack = FORMATS[name]()
    stored, numbers = tensors_in(plain), tensors_in(plain)
    for key in filter(_MATRIX.search, list(stored)):
        is_conv = key.startswith("transformer.h")
        parts, matrix = pack(stored.pop(key).T if is_conv else stored.pop(key))
        numbers[key] = matrix.T if is_conv else matrix
        stored = {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()} | stored
    packed = rewritten(plain, root / "packed", stored, quantization_config=settings)
    return packed, rewritten(plain, root / "plain", numbers)


def _mxfp4(plain, root):
    stored = tensors_in(plain)
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(key).shape
        stored[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    packed = rewritten(plain, root / "packed", stored, quantization_config=settings)
    model = loaded_by_transformers(packed, transformers.Mxfp4Config(dequantize=True))
    # transformers 5.17 dequantises experts to bfloat16, whatever dtype is asked for.
    return packed, rewritten(plain, root / "plain", model.float().state_dict())


def loaded_by_transformers(folder, dequantising):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=dequantising, attn_implementation="eager"
    )


def published(root, name, family="llama"):
    """The folders of a quantised checkpoint and of its weights dequantised. Tests must not change them."""
    family = "gpt-oss" if name == "mxfp4" else family
    if not (plain := root / family).exists():
        models.save(models.build(family, **_SIZES), plain)
    if (target := root / f"{family}-{name}").exists():
        return target / "packed", target / "plain"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _mxfp4(plain, target) if name == "mxfp4" else _packed(plain, target, name)
