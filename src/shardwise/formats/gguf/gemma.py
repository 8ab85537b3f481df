"""transformers' configs for the generations of Gemma."""

from shardwise.formats.gguf.metadata import Metadata
from shardwise.formats.gguf.rope import proportional_rope
from shardwise.formats.gguf.settings import Settings, Tensors, decoder, windows


def _query_scale(settings: Settings, blocks_of_27b: int) -> Settings:
    """The file does not hold it. Only the 27B models differ, and llama.cpp too tells them by their depth."""
    is_27b = settings["num_hidden_layers"] == blocks_of_27b
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    return settings | {"query_pre_attn_scalar": scalar}


def gemma2(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    defaults = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    caps = {key: keys.get(key, float, default) for key, default in defaults.items()}
    return "gemma2", _query_scale(decoder(keys, tensors), 46) | windows(keys, 2, 4096) | caps


def gemma3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    settings = _query_scale(decoder(keys, tensors), 62) | windows(keys, 6)
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return "gemma3_text", settings | {
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": sliding},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def gemma4(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    """Its blocks differ: in their heads, by whether they have a window, and in whether they reuse an earlier cache."""
    sliding = keys.by_block("attention.sliding_window_pattern", bool)
    if all(sliding) or not any(sliding):
        raise keys.invalid("attention.sliding_window_pattern", "has only one kind of block")
    local, full = sliding.index(True), sliding.index(False)
    widths, key_heads = keys.by_block("feed_forward_length", int), keys.by_block("attention.head_count_kv", int)
    has_values = any(f"blk.{full}.{key}.weight" in tensors for key in ("attn_v", "attn_qkv"))
    head_size = _head_size(keys, "")
    return "gemma4_text", _gemma4_extras(keys, tensors) | {
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "num_hidden_layers": len(sliding),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "sliding_window": keys.size("attention.sliding_window"),
        "num_attention_heads": keys.size("attention.head_count"),
        "num_key_value_heads": key_heads[local],
        "num_global_key_value_heads": key_heads[full],
        "head_dim": _head_size(keys, "_swa"),
        "global_head_dim": head_size,
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {
            "full_attention": proportional_rope(keys, tensors, head_size),
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)},
        },
    }


def _head_size(keys: Metadata, suffix: str) -> int:
    size = keys.size(f"attention.key_length{suffix}")
    for key in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
        if keys.size(key, size) != size:
            raise keys.invalid(key, "differs from the keys' length")
    return size


def _gemma4_extras(keys: Metadata, tensors: Tensors) -> Settings:
    """The small models have an embedding for each block, and one has experts beside each dense layer."""
    settings: Settings = {"hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0)}
    if table := tensors.get("per_layer_token_embd.weight"):
        settings["vocab_size_per_layer_input"] = table.shape[0]
    if keys.get("expert_count", int, 0):
        settings |= {
            "enable_moe_block": True,
            "num_experts": keys.size("expert_count"),
            "top_k_experts": keys.size("expert_used_count"),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        }
    return settings
