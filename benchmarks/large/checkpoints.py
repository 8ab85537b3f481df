"""Writes a checkpoint of a published shape with random weights, at the disk's rate and in little memory."""

import argparse
import json
import math
import os
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from benchmarks.cold import drop

_TOKENIZER, _END = "openai-community/gpt2", 50256
_POOL_BYTES, _SHARD_BYTES, _SPARE_BYTES = 64 << 20, 4 << 30, 2 << 30
_DEVIATION = 0.02

DENSE = {
    "gpt-j-6b": ("gptj", 28, {}),
    "cerebras-gpt-13b": (
        "gpt2",
        40,
        {"n_embd": 5120, "n_head": 40, "n_positions": 2048, "activation_function": "gelu"},
    ),
    "neox-20b": ("gpt_neox", 44, {}),
}
"""Each has its model type, its blocks, and the settings in which it differs from transformers' defaults."""


@dataclass(frozen=True)
class Qwen:
    blocks: int
    width: int
    key_heads: int
    inner: int
    experts: int = 0
    heads: int = 32
    head_size: int = 128


QWEN = {"qwen3-8b": Qwen(36, 4096, 8, 12288), "qwen3-30b-a3b": Qwen(48, 2048, 4, 768, experts=128)}

# Where a block keeps its float16 scale, and then its float16 minimum if it has one. IQ1_M and MXFP4 have neither.
_SCALES_AT = dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"], (0,))
_SCALES_AT |= dict.fromkeys(["IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"], (0,))
_SCALES_AT |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
_SCALES_AT |= {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
TYPES = sorted([*_SCALES_AT, "IQ1_M", "MXFP4"])


def _require_room(folder, size):
    if (free := shutil.disk_usage(folder).free) < size + _SPARE_BYTES:
        raise OSError(f"The checkpoint needs {size / 1e9:.0f} GB, and {folder} has {free / 1e9:.0f}. Give --scratch.")


def _pieces(pool, count, random):
    """Yields `count` of the pool's entries in all, as runs from random places in it."""
    most = len(pool) // 4
    for done in range(0, count, most):
        yield pool[random.integers(len(pool) - most) :][: min(most, count - done)]


def write_dense(name, folder, blocks=None):
    """Writes float16 safetensors, and leaves none of them in the page cache."""
    import torch
    import transformers

    kind, all_blocks, settings = DENSE[name]
    config = transformers.AutoConfig.for_model(kind, **settings, dtype="float16", bos_token_id=_END, eos_token_id=_END)
    config.num_hidden_layers = blocks or all_blocks
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    _require_room(folder, 2 * model.num_parameters())
    transformers.AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)
    shards, size = {}, 0
    for key, weight in model.named_parameters():
        shards.setdefault(f"model-{size // _SHARD_BYTES:05}.safetensors", {})[key] = tuple(weight.shape)
        size += 2 * weight.numel()
    random = np.random.default_rng(0)
    pool = (random.standard_normal(_POOL_BYTES // 2, np.float32) * _DEVIATION / 2).astype(np.float16)
    for file, shapes in shards.items():
        _write_shard(folder / file, shapes, pool, random)
    files = {key: file for file, shapes in shards.items() for key in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    drop(folder / file for file in shards)


def _write_shard(path, shapes, pool, random):
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[key] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for key, shape in shapes.items():
            if len(shape) == 1:
                file.write(np.full(shape, 1 if key.endswith("weight") else 0, np.float16))
            else:
                file.writelines(_pieces(pool, math.prod(shape), random))


def _with_scales(blocks, kind, *scales):
    if kind.name == "IQ1_M":  # Its scale is spread over the top four bits of its last four 16-bit words.
        bits = int(np.float16(scales[0]).view(np.uint16))
        for nibble in range(4):
            blocks[:, 49 + 2 * nibble] = blocks[:, 49 + 2 * nibble] & 15 | (bits >> 4 * nibble & 15) << 4
    elif kind.name == "MXFP4":
        blocks[:, 0] = 127 + round(math.log2(scales[0]))
    else:
        for at, scale in zip(_SCALES_AT[kind.name], scales, strict=True):
            blocks[:, at : at + 2] = np.array([scale], np.float16).view(np.uint8)
    return blocks


def random_blocks(kind, random, size=_POOL_BYTES):
    """Returns blocks of random codes, with scales that give their weights the spread of a trained model's."""
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.frombuffer(random.bytes(size - size % block_bytes), np.uint8).reshape(-1, block_bytes).copy()

    def sample(*scales):
        return gguf.dequantize(_with_scales(blocks[:1024].copy(), kind, *scales), kind)

    scales = [1.0]
    if len(_SCALES_AT.get(kind.name, ())) == 2:  # This minimum centres the weights.
        scales.append(-sample(1, 0).mean() / sample(0, 1).mean())
    factor = _DEVIATION / sample(*scales).std()
    return _with_scales(blocks, kind, *(scale * factor for scale in scales))


def _qwen_shapes(shape, blocks):
    width, inner, queries, keys = (
        shape.width,
        shape.inner,
        shape.heads * shape.head_size,
        shape.key_heads * shape.head_size,
    )
    block = {"attn_norm": (width,), "attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    block |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    block |= {"attn_output": (width, queries), "ffn_norm": (width,)}
    feed_forward = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if shape.experts:
        feed_forward = {f"{name}_exps": (shape.experts, *sizes) for name, sizes in feed_forward.items()}
        block["ffn_gate_inp"] = (shape.experts, width)
    shapes = {"token_embd": (_END + 1, width), "output_norm": (width,), "output": (_END + 1, width)}
    return shapes | {
        f"blk.{at}.{name}": sizes for at in range(blocks) for name, sizes in (block | feed_forward).items()
    }


def _qwen_settings(shape, blocks):
    from huggingface_hub import hf_hub_download

    words = json.loads(Path(hf_hub_download(_TOKENIZER, "tokenizer.json")).read_text())["model"]
    experts = {"expert_count": shape.experts, "expert_used_count": 8, "expert_feed_forward_length": shape.inner}
    return (experts if shape.experts else {}) | {
        "block_count": blocks,
        "context_length": 40960,
        "embedding_length": shape.width,
        "feed_forward_length": 3 * shape.width,
        "head_count": shape.heads,
        "head_count_kv": shape.key_heads,
        "key_length": shape.head_size,
        "value_length": shape.head_size,
        "rope_freq_base": 1e6,
        "layer_norm_rms_eps": 1e-6,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": sorted(words["vocab"], key=words["vocab"].get),
        "token_types": [gguf.TokenType.NORMAL] * _END + [gguf.TokenType.CONTROL],
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in words["merges"]],
        "bos_token_id": _END,
        "eos_token_id": _END,
        "add_bos_token": False,
    }


def write_gguf(name, path, blocks=None, block_type="Q4_K"):
    """Writes every matrix but the routers in one type. The vocabulary is GPT-2's."""
    shape, kind, random = QWEN[name], gguf.GGMLQuantizationType[block_type], np.random.default_rng(0)
    shapes = _qwen_shapes(shape, blocks or shape.blocks)
    (in_block, block_bytes), pool = gguf.GGML_QUANT_SIZES[kind], random_blocks(kind, random)
    _require_room(path.parent, sum(map(math.prod, shapes.values())) // in_block * block_bytes)
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "qwen3")
    for setting, value in _qwen_settings(shape, blocks or shape.blocks).items():
        getattr(writer, f"add_{setting}")(value)
    contents = []
    for key, sizes in shapes.items():
        count = math.prod(sizes)
        if len(sizes) == 1 or key.endswith("gate_inp"):
            values = np.ones(sizes) if len(sizes) == 1 else random.normal(0, 0.05, sizes)
            writer.add_tensor_info(f"{key}.weight", sizes, np.dtype(np.float32), 4 * count)
            contents.append([values.astype(np.float32)])
        else:
            writer.add_tensor_info(f"{key}.weight", sizes, np.dtype(np.float32), count // in_block * block_bytes, kind)
            contents.append(_pieces(pool, count // in_block, random))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for pieces in contents:
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.writelines(pieces)
        file.write(bytes(-file.tell() % writer.data_alignment))
        file.flush()
        os.fsync(file.fileno())  # Otherwise the system would write it out during the timing.


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.large.checkpoints", description=__doc__)
    parser.add_argument("shape", choices=[*QWEN, *DENSE])
    parser.add_argument("path", type=Path, help="a GGUF file for a Qwen shape, and a folder for the others")
    parser.add_argument("--blocks", type=int, help="in place of the published number")
    parser.add_argument("--type", default="Q4_K", choices=TYPES, help="of a GGUF file's matrices")
    options = parser.parse_args()
    if options.shape in QWEN:
        write_gguf(options.shape, options.path, options.blocks, options.type)
    else:
        write_dense(options.shape, options.path, options.blocks)


if __name__ == "__main__":
    main()
