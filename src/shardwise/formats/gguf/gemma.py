"""The settings of the generations of Gemma."""

from functools import partial

from shardwise.formats.gguf.metadata import Metadata
from shardwise.formats.gguf.rope import proportional_rope
from shardwise.formats.gguf.settings import (
    DECODER,
    HEADS,
    WIDTH,
    Key,
    Settings,
    head_size,
    rope,
    rotated_whole,
    windows,
)

_FINAL_CAP = Key("final_logit_softcapping", float, None)


def _query_scale(blocks_of_27b: int, keys: Metadata) -> int:
    """The file does not hold it. Only the 27B models differ, and llama.cpp too tells them by their depth."""
    return int(WIDTH(keys) // HEADS(keys)) if keys.blocks == blocks_of_27b else head_size(keys)


def _two_ropes(keys: Metadata, full: Settings) -> Settings:
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return {"full_attention": full, "sliding_attention": sliding}


def _sliding(keys: Metadata) -> list[bool]:
    sliding = keys.by_block("attention.sliding_window_pattern", bool)
    if all(sliding) or not any(sliding):
        raise keys.invalid("attention.sliding_window_pattern", "has only one kind of block")
    return sliding


def _key_heads(keys: Metadata, *, sliding: bool) -> int:
    return keys.by_block("attention.head_count_kv", int)[_sliding(keys).index(sliding)]


def _width(keys: Metadata, block: int = 0) -> int:
    return keys.by_block("feed_forward_length", int)[block]


def _keys_are_values(keys: Metadata) -> bool:
    return not any(f"blk.{_sliding(keys).index(False)}.{key}.weight" in keys.tensors for key in ("attn_v", "attn_qkv"))


def _rows_for_blocks(keys: Metadata) -> int:
    """The small models have an embedding for each block. The others keep transformers' default."""
    return table.shape[0] if (table := keys.tensors.get("per_layer_token_embd.weight")) else 262_144


GEMMA2 = (DECODER | windows(2, 4096)) | {
    "query_pre_attn_scalar": partial(_query_scale, 46),
    "attn_logit_softcapping": Key("attn_logit_softcapping", float, 50.0),
    "final_logit_softcapping": Key(_FINAL_CAP.name, float, 30.0),
}
GEMMA3 = (DECODER | windows(6)) | {
    "query_pre_attn_scalar": partial(_query_scale, 62),
    "rope_parameters": lambda keys: _two_ropes(keys, rope(keys)),
    "final_logit_softcapping": _FINAL_CAP,
}
GEMMA4 = DECODER | {
    "intermediate_size": _width,
    "use_double_wide_mlp": lambda keys: _width(keys, -1) == 2 * _width(keys),
    "layer_types": lambda keys: ["sliding_attention" if each else "full_attention" for each in _sliding(keys)],
    "sliding_window": Key("attention.sliding_window"),
    "num_key_value_heads": partial(_key_heads, sliding=True),
    "num_global_key_value_heads": partial(_key_heads, sliding=False),
    "head_dim": partial(rotated_whole, suffix="_swa"),
    "global_head_dim": rotated_whole,
    "attention_k_eq_v": _keys_are_values,
    "num_kv_shared_layers": Key("attention.shared_kv_layers", int, 0),
    "final_logit_softcapping": _FINAL_CAP,
    "rope_parameters": lambda keys: _two_ropes(keys, proportional_rope(keys, head_size(keys))),
    "hidden_size_per_layer_input": Key("embedding_length_per_layer_input", int, 0),
    "vocab_size_per_layer_input": _rows_for_blocks,
    "enable_moe_block": lambda keys: keys.is_set("expert_count"),
    "num_experts": Key("expert_count", int, None),
    "top_k_experts": Key("expert_used_count", int, None),
    "moe_intermediate_size": Key("expert_feed_forward_length", int, None),
}
"""Its blocks differ: in their heads, by whether they have a window, and in whether they reuse an earlier cache."""
