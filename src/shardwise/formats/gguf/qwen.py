"""transformers' configs for the generations of Qwen."""

from shardwise.formats.gguf.metadata import Metadata
from shardwise.formats.gguf.settings import Settings, Tensors, decoder, experts


def qwen2_moe(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "qwen2_moe", decoder(keys, tensors) | _with_shared_expert(keys)


def qwen3_moe(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    own = {"moe_intermediate_size": keys.size("expert_feed_forward_length"), "norm_topk_prob": True}
    return "qwen3_moe", decoder(keys, tensors) | experts(keys) | own


def qwen35(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    """Most blocks have linear attention. Those at the end that only draft further tokens are left out."""
    settings = decoder(keys, tensors, partial_rope=True)
    settings["rope_parameters"]["mrope_section"] = keys.items("rope.dimension_sections", int)[:3]
    blocks = keys.size("block_count") - keys.get("nextn_predict_layers", int, 0)
    if blocks < 1:
        raise keys.invalid("nextn_predict_layers", "leaves no other block")
    period, value_heads = keys.size("full_attention_interval", 4), keys.size("ssm.time_step_rank")
    linear = [bool(number % period) for number in range(1, blocks + 1)]
    if "attention.recurrent_layers" in keys:
        linear = keys.by_block("attention.recurrent_layers", bool)[:blocks]
    if value_heads % keys.size("ssm.group_count"):
        raise keys.invalid("ssm.group_count", f"does not divide the {value_heads} heads")
    return "qwen3_5_text", settings | {
        "num_hidden_layers": blocks,
        "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def qwen35_moe(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    settings = qwen35(keys, tensors)[1] | _with_shared_expert(keys)
    del settings["intermediate_size"]
    return "qwen3_5_moe_text", settings


def _with_shared_expert(keys: Metadata) -> Settings:
    return experts(keys, "num_experts") | {
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }
