"""The parts of transformers' configs that several GGUF architectures share."""

from collections.abc import Mapping
from typing import Any

from shardwise.formats.gguf.metadata import Metadata
from shardwise.formats.gguf.rope import rope_parameters
from shardwise.formats.gguf.source import GgufTensor

Settings = dict[str, Any]
Tensors = Mapping[str, GgufTensor]

_DENSE, _EXPERT = "feed_forward_length", "expert_feed_forward_length"


def decoder(keys: Metadata, tensors: Tensors, *, partial_rope: bool = False) -> Settings:
    """What the architectures in Llama's style have in common."""
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    if keys.size("attention.value_length", head_size) != head_size:
        raise keys.invalid("attention.value_length", "differs from the keys' length")
    rotated = keys.size("rope.dimension_count", head_size)
    if rotated != head_size and not partial_rope:
        raise keys.invalid("rope.dimension_count", f"is {rotated}, and a head has {head_size} numbers")
    share = {"partial_rotary_factor": rotated_share(rotated, head_size)} if partial_rope else {}
    return {
        "hidden_size": width,
        "intermediate_size": keys.size(_DENSE if _DENSE in keys or _EXPERT not in keys else _EXPERT),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(keys, tensors, rotated) | share,
    }


def rotated_share(rotated: int, head_size: int) -> float:
    """transformers rounds the product down."""
    return rotated / head_size if int(rotated / head_size * head_size) == rotated else (rotated + 0.5) / head_size


def biases(tensors: Tensors) -> Settings:
    in_attention = "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors
    return {"attention_bias": in_attention, "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def experts(keys: Metadata, count: str = "num_local_experts") -> Settings:
    return {count: keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def windows(keys: Metadata, period: int, window: int = 0) -> Settings:
    """Each `period`th block sees everything, and the others a sliding window."""
    window = keys.get("attention.sliding_window", int, window)
    period = keys.size("attention.sliding_window_pattern", period) if window else 1
    numbers = range(1, keys.size("block_count") + 1)
    return {
        "sliding_window": window or keys.size("context_length"),
        "layer_types": ["sliding_attention" if number % period else "full_attention" for number in numbers],
    }
