"""The settings of a config that must be worked out from a GGUF file. architectures.toml names these functions.

The last few go the other way, for an export.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.compat import Config
from shardwise.formats.gguf.metadata import Metadata

Settings = dict[str, Any]

MOST_BLOCKS = 1024
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_FREQUENCIES, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
ROPE_TENSORS = _FREQUENCIES, _LONG, _SHORT
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_YARN = ("attn_factor", "beta_fast", "beta_slow", "log_multiplier", "truncate")
_YARN_NAMES = {"attn_factor": "attention_factor", "log_multiplier": "mscale_all_dim"}


def blocks(keys: Metadata) -> int:
    return keys.blocks


def head_size(keys: Metadata, suffix: str = "") -> int:
    size = keys.size(f"attention.key_length{suffix}", _width_of_a_head(keys))
    if keys.size(f"attention.value_length{suffix}", size) != size:
        raise keys.invalid(f"attention.value_length{suffix}", "differs from the keys' length")
    return size


def _width_of_a_head(keys: Metadata) -> int:
    return keys.size("embedding_length") // keys.size("attention.head_count")


def attention_scale(keys: Metadata) -> float:
    return float(head_size(keys) ** -0.5)


def query_scale(keys: Metadata, blocks_of_27b: int) -> int:
    """Gemma's file does not hold it. Only the 27B models differ, and llama.cpp too tells them by their depth."""
    return _width_of_a_head(keys) if keys.blocks == blocks_of_27b else head_size(keys)


def unrotated_size(keys: Metadata) -> int:
    whole = keys.size("attention.key_length_mla", keys.size("attention.key_length"))
    return whole - keys.size("rope.dimension_count")


def _rotated_whole(keys: Metadata, suffix: str = "") -> int:
    """Gives the size of a head, all of which must be rotated."""
    size = head_size(keys, suffix)
    if (rotated := keys.size(f"rope.dimension_count{suffix}", size)) != size:
        raise keys.invalid(f"rope.dimension_count{suffix}", f"is {rotated}, and a head has {size} numbers")
    return size


def _rope_parameters(keys: Metadata, size: int) -> Settings:
    """`size` is how many numbers of each head are rotated."""
    theta, context = keys.get("rope.freq_base", float, 1e4), keys.size("context_length")
    original = keys.size("rope.scaling.original_context_length", context)
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0)) or 1.0
    kind = keys.get("rope.scaling.type", str, "linear")
    factors = {key: _factors(keys, key, size) for key in ROPE_TENSORS if key in keys.tensors}
    scaling: Settings
    if factors.keys() == {_LONG, _SHORT} and kind != "yarn" and factor == 1:
        attention = keys.get("rope.scaling.attn_factor", float, 1.0)
        scaling = _long_rope(factors[_SHORT], factors[_LONG], original, context, attention)
    elif factors.keys() == {_FREQUENCIES} and factor == 1:
        scaling = _llama3(factors[_FREQUENCIES], theta, context)
    elif factors or kind not in ("none", "linear", "yarn"):
        raise keys.invalid("rope.scaling.type", f"is {' with '.join([kind, *factors])}")
    elif kind == "none" or factor == 1:
        scaling = {"rope_type": "default"}
    elif kind == "linear":
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        given = {_YARN_NAMES.get(name, name): key for name in _YARN if (key := f"rope.scaling.yarn_{name}") in keys}
        scaling |= {name: keys.get(key, bool if name == "truncate" else float) for name, key in given.items()}
        scaling |= {"mscale": 1.0} if "mscale_all_dim" in scaling else {}
    return {"rope_theta": theta} | scaling


def _proportional_rope(keys: Metadata, size: int) -> Settings:
    """Gemma 4 rotates only by its first frequencies. The file divides the others by a huge number."""
    factors = _factors(keys, _FREQUENCIES, size) if _FREQUENCIES in keys.tensors else torch.ones(1)
    rotated = int((factors == 1).sum())
    if not (factors[rotated:] > 1e20).all():
        raise keys.invalid("rope.freq_base", f"is scaled by {_FREQUENCIES} in an unknown way")
    theta = keys.get("rope.freq_base", float, 1e4)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": rotated / len(factors)}


def _factors(keys: Metadata, key: str, size: int) -> Tensor:
    if (tensor := keys.tensors[key]).shape != (size // 2,):
        raise keys.invalid("rope.dimension_count", f"is {size}, and {key} has the shape {list(tensor.shape)}")
    source = tensor.source()
    return source.read(torch.float32) if source.has_numbers else torch.ones(tensor.shape)


def _llama3(factors: Tensor, theta: float, context: int) -> Settings:
    """The file has only what each frequency is divided by. Llama's own settings are used if they give that."""
    for high in (4.0, 1.000001):  # Llama 4 has 1, about which transformers would warn
        scaling = _LLAMA3 | {"rope_theta": theta, "factor": float(factors.max()), "high_freq_factor": high}
        if torch.allclose(_llama3_factors(scaling, len(factors)), factors, rtol=1e-5):
            return scaling
    return _long_rope(factors, factors, context, context, 1.0)


def _llama3_factors(rope: Settings, count: int) -> Tensor:
    turns = 8192 / (2 * math.pi) * rope["rope_theta"] ** -(torch.arange(count, dtype=torch.float64) / count)
    kept = ((turns - 1) / (rope["high_freq_factor"] - 1)).clamp(0, 1)
    return torch.reciprocal((1 - kept) / rope["factor"] + kept).float()


def _long_rope(short: Tensor, long: Tensor, original: int, context: int, attention: float) -> Settings:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": attention,
    }


def rope(keys: Metadata) -> Settings:
    return _rope_parameters(keys, _rotated_whole(keys))


def partial_rope(keys: Metadata) -> Settings:
    size = head_size(keys)
    rotated = keys.size("rope.dimension_count", size)
    share = rotated / size if int(rotated / size * size) == rotated else (rotated + 0.5) / size  # it is rounded down
    return _rope_parameters(keys, rotated) | {"partial_rotary_factor": share}


def sectioned_rope(keys: Metadata) -> Settings:
    return partial_rope(keys) | {"mrope_section": keys.items("rope.dimension_sections", int)[:3]}


def latent_rope(keys: Metadata) -> Settings:
    """The file holds a tenth of mscale_all_dim, and every published config has the same number for mscale."""
    found = _rope_parameters(keys, keys.size("rope.dimension_count"))
    if "mscale_all_dim" in found:
        found["mscale"] = found["mscale_all_dim"] = round(10 * found["mscale_all_dim"], 6)
    return found


def ministral_rope(keys: Metadata) -> Settings:
    """Ministral 3 scales its queries by their position."""
    original, beta = keys.size("rope.scaling.original_context_length"), keys.get("attention.temperature_scale", float)
    return rope(keys) | {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}


def gpt_oss_rope(keys: Metadata) -> Settings:
    found = rope(keys)
    return {"truncate": False} | found if found["rope_type"] == "yarn" else found  # as in every published config


def gemma_ropes(keys: Metadata, proportional: bool = False) -> Settings:
    full = _proportional_rope(keys, head_size(keys)) if proportional else rope(keys)
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return {"full_attention": full, "sliding_attention": sliding}


def rope_pattern(keys: Metadata) -> list[int] | None:
    """Gives 1 for each block that rotates its queries and keys, if the file says which do."""
    return list(map(int, keys.by_block("attention.rope_pattern", bool))) if "attention.rope_pattern" in keys else None


def windowed_blocks(keys: Metadata, period: int, always: bool = False) -> list[str]:
    """Each `period`th block sees everything, and the others a window, `always` or if the file gives one."""
    step = keys.size(_PATTERN, period) if always or keys.is_set(_WINDOW) else 1
    return ["sliding_attention" if number % step else "full_attention" for number in range(1, keys.blocks + 1)]


def qwen_blocks(keys: Metadata) -> list[str]:
    period = keys.size("full_attention_interval", 4)
    linear = [bool(number % period) for number in range(1, keys.blocks + 1)]
    if "attention.recurrent_layers" in keys:
        linear = keys.by_block("attention.recurrent_layers", bool)
    return ["linear_attention" if each else "full_attention" for each in linear]


def block_kinds(keys: Metadata, attention: str, other: str) -> list[str]:
    """A block without attention has no heads for keys."""
    return [attention if heads else other for heads in keys.by_block("attention.head_count_kv", int)]


def nemotron_blocks(keys: Metadata) -> str:
    """Each block is only one thing: attention (*), Mamba (M), experts (E) or a dense layer (-)."""
    dense, widths = "E" if keys.is_set("expert_count") else "-", keys.by_block("feed_forward_length", int)
    return "".join(dense if width else kind for kind, width in zip(block_kinds(keys, "*", "M"), widths, strict=True))


def ssm_head_size(keys: Metadata) -> int:
    heads = keys.size("ssm.time_step_rank")
    if heads % keys.size("ssm.group_count"):
        raise keys.invalid("ssm.group_count", f"does not divide the {heads} heads")
    return keys.size("ssm.inner_size") // heads


def ssm_expansion(keys: Metadata) -> int:
    return keys.size("ssm.inner_size") // keys.size("embedding_length")


def topk_method(keys: Metadata) -> str:
    return "group_limited_greedy" if keys.get("expert_group_count", int, 1) > 1 else "greedy"


def llama4(keys: Metadata) -> Settings:
    is_unchunked = keys.get(_WINDOW, int, 1) == 0
    return {
        "use_qk_norm": keys.size("expert_count") != 128,  # llama.cpp too tells Maverick by its experts
        "no_rope_layers": rope_pattern(keys) or ([1] * keys.blocks if is_unchunked else None),
        "layer_types": ["full_attention"] * keys.blocks if is_unchunked else None,
    }


def gemma4(keys: Metadata) -> Settings:
    """Its blocks differ: in their heads, by whether they have a window, and in whether they reuse an earlier cache."""
    sliding, widths = keys.by_block(_PATTERN, bool), keys.by_block("feed_forward_length", int)
    if all(sliding) or not any(sliding):
        raise keys.invalid(_PATTERN, "has only one kind of block")
    key_heads, full = keys.by_block("attention.head_count_kv", int), sliding.index(False)
    embedding = keys.tensors.get("per_layer_token_embd.weight")  # only the small models have one for each block
    return {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "num_key_value_heads": key_heads[sliding.index(True)],
        "num_global_key_value_heads": key_heads[full],
        "head_dim": _rotated_whole(keys, "_swa"),
        "global_head_dim": _rotated_whole(keys),
        "attention_k_eq_v": not any(f"blk.{full}.{key}.weight" in keys.tensors for key in ("attn_v", "attn_qkv")),
        "vocab_size_per_layer_input": embedding.shape[0] if embedding else 262_144,  # transformers' default
        "enable_moe_block": keys.is_set("expert_count"),
    }


def t5(keys: Metadata) -> Settings:
    is_gated = any(key.endswith("ffn_gate.weight") for key in keys.tensors)
    return {
        "num_decoder_layers": min(keys.size("decoder_block_count", keys.blocks), MOST_BLOCKS),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "tie_word_embeddings": not is_gated,  # T5 then scales its outputs, as only version 1.0 does
    }


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def keys_for(config: Config) -> Settings:
    """Returns the keys from which the rules above work out this config's settings."""
    found = {"block_count": config.num_hidden_layers, "feed_forward_length": 4 * config.hidden_size}  # GPT-2 omits it
    if not (rope := getattr(config, "rope_parameters", None)):
        return found
    if "sliding_attention" in rope:
        found["rope.freq_base_swa"], rope = float(rope["sliding_attention"]["rope_theta"]), rope["full_attention"]
        found[_PATTERN] = [*config.layer_types, "full_attention"].index("full_attention") + 1
    if rope["rope_type"] in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    found["attention.key_length"] = found["attention.value_length"] = head_dim(config)
    found["rope.dimension_count"] = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    return found | {"rope.freq_base": float(rope["rope_theta"])}


def rope_tensors(config: Config) -> dict[str, Tensor]:
    rope = getattr(config, "rope_parameters", None) or {}
    return {_FREQUENCIES: _llama3_factors(rope, head_dim(config) // 2)} if rope.get("rope_type") == "llama3" else {}
