"""Writes quantised checkpoints with random weights, at the disk's rate. Matrices of one shape have the same bytes."""

import functools

import numpy as np
import torch
import transformers

_ARCHITECTURES = {"llama": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
_GROUP = 128
_BITS = {"Q4_K": 4.5, "Q8_0": 8.5, "MXFP4": 4.25, "AWQ": 4 + 20 / _GROUP, "F16": 16, "F32": 32}


def _skeleton(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def _type_of(name, parameter, kind):
    """As in published files, AWQ packs only the blocks, and MXFP4 only the experts."""
    if parameter.ndim == 1 or name.endswith(("bias", "router.weight", "mlp.gate.weight")):
        return "F32"
    if kind == "AWQ":
        return kind if ".layers." in name else "F16"
    return "Q8_0" if kind == "MXFP4" and parameter.ndim == 2 else kind


def bytes_of_a_token(config, kind):
    """Returns the bytes that one token reads of the dense matrices, and of the experts."""
    dense = experts = 0
    for name, parameter in _skeleton(config).named_parameters():
        size = parameter.numel() * _BITS[_type_of(name, parameter, kind)] / 8
        if ".experts." in name:
            experts += size * config.num_experts_per_tok / len(parameter)
        elif "embed_tokens" not in name:
            dense += size
    return dense, experts


def _wide(name, shape, random):
    is_norm = len(shape) == 1 and name.endswith("weight")
    return np.ones(shape, np.float32) if is_norm else random.standard_normal(shape, np.float32) * 0.02


def write_gguf(config, kind, path):
    import gguf

    from benchmarks.large.checkpoints import random_blocks
    from tests.support import gguf_files

    @functools.cache
    def blocks(kind, *shape):
        in_block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        pool = random_blocks(gguf.GGMLQuantizationType[kind], random, 1 << 20)
        return np.resize(pool, (*shape[:-1], shape[-1] // in_block * size))

    model, architecture, random = _skeleton(config), _ARCHITECTURES[config.model_type], np.random.default_rng(0)
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    table, tensors = gguf.get_tensor_name_map(known, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        own, key = _type_of(name, parameter, kind), gguf_files._key(table, name)
        shape = (parameter.mT if architecture == "gpt-oss" and parameter.ndim == 3 else parameter).shape
        # One column of a packed matrix is enough to show into which of the file's tensors its rows go.
        rows = _wide(name, shape, random) if own == "F32" else np.empty((*shape[:-1], 1))
        for part, values in gguf_files._arranged(config, architecture, name, key, rows).items():
            tensors[part] = (values if own == "F32" else blocks(own, *values.shape[:-1], shape[-1])), own
    metadata = {"general.architecture": architecture} | gguf_files.metadata_of(model, architecture)
    gguf_files.write(path, metadata | gguf_files.byte_vocabulary(config.vocab_size), tensors)


def write_awq(config, folder):
    from safetensors.numpy import save_file

    @functools.cache
    def parts(outputs, inputs):
        return {
            "qweight": random.integers(-(2**31), 2**31, (inputs, outputs // 8), np.int32),
            "qzeros": np.full((inputs // _GROUP, outputs // 8), 0x78787878, np.int32),  # This centres the weights.
            "scales": np.full((inputs // _GROUP, outputs), 0.004, np.float16),
        }

    random, tensors = np.random.default_rng(0), {}
    for name, parameter in _skeleton(config).named_parameters():
        if _type_of(name, parameter, "AWQ") == "AWQ":
            tensors |= {name.removesuffix("weight") + part: each for part, each in parts(*parameter.shape).items()}
        else:
            numbers = _wide(name, (1, 1 << 20) if parameter.ndim > 1 else parameter.shape, random)
            tensors[name] = np.resize(numbers.astype(np.float16), parameter.shape)
    settings = {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm", "zero_point": True}
    config.quantization_config = settings
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
