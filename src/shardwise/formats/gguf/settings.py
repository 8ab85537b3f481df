"""How a transformers config is stated in a GGUF file, and the tables of settings for most architectures.

A table maps each of a config's settings to one of three things. A `Key` is stored in the file as it is. Any other
function works the setting out from the file. A plain value is one that llama.cpp takes for granted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardwise.formats.gguf.metadata import REQUIRED, Metadata
from shardwise.formats.gguf.rope import rope_parameters

Settings = dict[str, Any]


@dataclass(frozen=True)
class Key:
    name: str
    kind: type = int
    default: Any = REQUIRED
    """It stands in for a value that is absent or zero, and may be a function of the file."""

    def __call__(self, keys: Metadata) -> Any:
        if self.default is not REQUIRED and not keys.is_set(self.name):
            return value_of(self.default, keys)
        return keys.size(self.name) if self.kind is int else keys.get(self.name, self.kind)


def value_of(setting: Any, keys: Metadata) -> Any:
    return setting(keys) if callable(setting) else setting


def has(*endings: str) -> Callable[[Metadata], bool]:
    """Makes a setting that says whether any tensor's key has one of these endings."""
    return lambda keys: any(key.endswith(endings) for key in keys.tensors)


WIDTH, HEADS, CONTEXT = Key("embedding_length"), Key("attention.head_count"), Key("context_length")
DENSE_WIDTH, EXPERT_WIDTH = Key("feed_forward_length"), Key("expert_feed_forward_length")
RMS_EPSILON, EPSILON = Key("attention.layer_norm_rms_epsilon", float), Key("attention.layer_norm_epsilon", float)
WINDOW = Key("attention.sliding_window", int, None)


def blocks(keys: Metadata) -> int:
    return keys.blocks


def head_size(keys: Metadata, suffix: str = "") -> int:
    size = keys.size(f"attention.key_length{suffix}", WIDTH(keys) // HEADS(keys))
    if keys.size(f"attention.value_length{suffix}", size) != size:
        raise keys.invalid(f"attention.value_length{suffix}", "differs from the keys' length")
    return size


def rotated_whole(keys: Metadata, suffix: str = "") -> int:
    """Gives the size of a head, all of which must be rotated."""
    size = head_size(keys, suffix)
    if (rotated := keys.size(f"rope.dimension_count{suffix}", size)) != size:
        raise keys.invalid(f"rope.dimension_count{suffix}", f"is {rotated}, and a head has {size} numbers")
    return size


def rope(keys: Metadata) -> Settings:
    return rope_parameters(keys, rotated_whole(keys))


def partial_rope(keys: Metadata) -> Settings:
    size = head_size(keys)
    rotated = keys.size("rope.dimension_count", size)
    share = rotated / size if int(rotated / size * size) == rotated else (rotated + 0.5) / size  # it is rounded down
    return rope_parameters(keys, rotated) | {"partial_rotary_factor": share}


def rope_pattern(keys: Metadata) -> list[int] | None:
    """Gives 1 for each block that rotates its queries and keys, if the file says which do."""
    return list(map(int, keys.by_block("attention.rope_pattern", bool))) if "attention.rope_pattern" in keys else None


def windows(period: int, window: int = 0) -> Settings:
    """Each `period`th block sees everything, and the others a sliding window."""

    def layer_types(keys: Metadata) -> list[str]:
        step = keys.size("attention.sliding_window_pattern", period) if window or WINDOW(keys) else 1
        return ["sliding_attention" if number % step else "full_attention" for number in range(1, keys.blocks + 1)]

    return {"sliding_window": Key(WINDOW.name, int, window or CONTEXT), "layer_types": layer_types}


SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": Key(DENSE_WIDTH.name, int, EXPERT_WIDTH),
    "num_hidden_layers": blocks,
    "num_attention_heads": HEADS,
    "max_position_embeddings": CONTEXT,
}
GROUPED = SIZES | {"num_key_value_heads": Key("attention.head_count_kv", int, HEADS), "head_dim": head_size}
DECODER = GROUPED | {"rms_norm_eps": RMS_EPSILON, "rope_parameters": rope}
"""The architectures in Llama's style have these in common."""
PARTLY_ROTATED = DECODER | {"rope_parameters": partial_rope}
BIASES = {"attention_bias": has("attn_q.bias", "attn_qkv.bias"), "mlp_bias": has("ffn_up.bias")}
GRANITE = BIASES | {
    "attention_multiplier": Key("attention.scale", float, lambda keys: head_size(keys) ** -0.5),
    "embedding_multiplier": Key("embedding_scale", float, 1.0),
    "residual_multiplier": Key("residual_scale", float, 1.0),
    "logits_scaling": Key("logit_scale", float),
}

# Mixtures of experts, and DeepSeek's latent attention.
HAS_EXPERTS, GROUPS = Key("expert_count", int, 0), Key("expert_group_count", int, 1)
SHARED_WIDTH, DENSE_BLOCKS = Key("expert_shared_feed_forward_length"), Key("leading_dense_block_count", int, 0)
_ROTATED = Key("rope.dimension_count")


def experts(count: str = "num_local_experts") -> Settings:
    return {count: Key("expert_count"), "num_experts_per_tok": Key("expert_used_count")}


def _latent_rope(keys: Metadata) -> Settings:
    """The file holds a tenth of mscale_all_dim, and every published config has the same number for mscale."""
    found = rope_parameters(keys, _ROTATED(keys))
    if "mscale_all_dim" in found:
        found["mscale"] = found["mscale_all_dim"] = round(10 * found["mscale_all_dim"], 6)
    return found


def _unrotated(keys: Metadata) -> int:
    return keys.size("attention.key_length_mla", keys.size("attention.key_length")) - keys.size(_ROTATED.name)


def _is_unchunked(keys: Metadata) -> bool:
    return keys.get(WINDOW.name, int, 1) == 0


NARROW_EXPERTS = experts("num_experts") | {"moe_intermediate_size": EXPERT_WIDTH}
WITH_SHARED_EXPERT = NARROW_EXPERTS | {"shared_expert_intermediate_size": SHARED_WIDTH}
ROUTED = experts("n_routed_experts") | {
    "moe_intermediate_size": EXPERT_WIDTH,
    "n_shared_experts": Key("expert_shared_count"),
    "routed_scaling_factor": Key("expert_weights_scale", float, 1.0),
    "norm_topk_prob": Key("expert_weights_norm", bool, False),
    "n_group": GROUPS,
    "topk_group": Key("expert_group_used_count", int, GROUPS),
}
"""GLM and Nemotron route as DeepSeek does."""
DEEPSEEK = (SIZES | ROUTED) | {
    "first_k_dense_replace": DENSE_BLOCKS,
    "num_key_value_heads": lambda keys: keys.size(HEADS.name),
    "q_lora_rank": Key("attention.q_lora_rank", int, None),
    "kv_lora_rank": Key("attention.kv_lora_rank"),
    "qk_rope_head_dim": _ROTATED,
    "qk_nope_head_dim": _unrotated,
    "v_head_dim": Key("attention.value_length_mla", int, Key("attention.value_length")),
    "rms_norm_eps": RMS_EPSILON,
    "rope_parameters": _latent_rope,
}
LLAMA4 = (DECODER | experts()) | {
    "intermediate_size": EXPERT_WIDTH,
    "intermediate_size_mlp": DENSE_WIDTH,
    "interleave_moe_layer_step": Key("interleave_moe_layer_step"),
    "use_qk_norm": lambda keys: HAS_EXPERTS(keys) != 128,  # llama.cpp too tells Maverick by its experts
    "no_rope_layers": lambda keys: rope_pattern(keys) or ([1] * keys.blocks if _is_unchunked(keys) else None),
    "layer_types": lambda keys: ["full_attention"] * keys.blocks if _is_unchunked(keys) else None,
}

# Hybrids, in which some blocks are recurrent and the others have attention.
_KERNEL, _STATE, _SSM_GROUPS = Key("ssm.conv_kernel"), Key("ssm.state_size"), Key("ssm.group_count")
_SSM_HEADS, _INNER = Key("ssm.time_step_rank"), Key("ssm.inner_size")


def _ssm_head_size(keys: Metadata) -> int:
    if _SSM_HEADS(keys) % _SSM_GROUPS(keys):
        raise keys.invalid(_SSM_GROUPS.name, f"does not divide the {_SSM_HEADS(keys)} heads")
    return int(_INNER(keys) // _SSM_HEADS(keys))


def _qwen_blocks(keys: Metadata) -> list[str]:
    period = keys.size("full_attention_interval", 4)
    linear = [bool(number % period) for number in range(1, keys.blocks + 1)]
    if "attention.recurrent_layers" in keys:
        linear = keys.by_block("attention.recurrent_layers", bool)
    return ["linear_attention" if each else "full_attention" for each in linear]


def _sectioned_rope(keys: Metadata) -> Settings:
    return partial_rope(keys) | {"mrope_section": keys.items("rope.dimension_sections", int)[:3]}


def _kinds(keys: Metadata, attention: str, other: str) -> list[str]:
    """A block without attention has no heads for keys."""
    return [attention if heads else other for heads in keys.by_block("attention.head_count_kv", int)]


def _nemotron_blocks(keys: Metadata) -> str:
    """Each block is only one thing: attention (*), Mamba (M), experts (E) or a dense layer (-)."""
    dense, widths = "E" if HAS_EXPERTS(keys) else "-", keys.by_block(DENSE_WIDTH.name, int)
    return "".join(dense if width else kind for kind, width in zip(_kinds(keys, "*", "M"), widths, strict=True))


QWEN3_NEXT = PARTLY_ROTATED | {
    "layer_types": _qwen_blocks,
    "linear_conv_kernel_dim": _KERNEL,
    "linear_num_key_heads": _SSM_GROUPS,
    "linear_key_head_dim": _STATE,
    "linear_num_value_heads": _SSM_HEADS,
    "linear_value_head_dim": _ssm_head_size,
}
QWEN35 = QWEN3_NEXT | {"rope_parameters": _sectioned_rope}
GRANITE_HYBRID = (GROUPED | GRANITE) | {
    "layer_types": lambda keys: _kinds(keys, "attention", "mamba"),
    "rms_norm_eps": RMS_EPSILON,
    "num_local_experts": HAS_EXPERTS,
    "num_experts_per_tok": Key("expert_used_count", int, 0),
    "shared_intermediate_size": SHARED_WIDTH,
    "mamba_d_conv": _KERNEL,
    "mamba_d_state": _STATE,
    "mamba_n_groups": _SSM_GROUPS,
    "mamba_n_heads": _SSM_HEADS,
    "mamba_expand": lambda keys: _INNER(keys) // WIDTH(keys),
    "mamba_conv_bias": has("ssm_conv1d.bias"),
}
NEMOTRON_H = (GROUPED | BIASES) | {
    "hybrid_override_pattern": _nemotron_blocks,
    "layer_norm_epsilon": Key(RMS_EPSILON.name, float, EPSILON),
    "conv_kernel": _KERNEL,
    "ssm_state_size": _STATE,
    "n_groups": _SSM_GROUPS,
    "mamba_num_heads": _SSM_HEADS,
    "mamba_head_dim": _ssm_head_size,
    "use_conv_bias": has("ssm_conv1d.bias"),
}
NEMOTRON_EXPERTS = {
    "moe_shared_expert_intermediate_size": SHARED_WIDTH,
    "moe_latent_size": Key("moe_latent_size", int, None),
}
LFM2 = GROUPED | {
    "layer_types": lambda keys: _kinds(keys, "full_attention", "conv"),
    "norm_eps": RMS_EPSILON,
    "rope_parameters": rope,
    "conv_L_cache": Key("shortconv.l_cache"),
}
