"""transformers' config for each GGUF architecture. What a file leaves unsaid is what llama.cpp takes it to be."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from transformers import AutoConfig

from shardwise.errors import ShardwiseError, first_line, some_of
from shardwise.files.gguf.contents import Contents, GgufTensor
from shardwise.hf_internals import Config
from shardwise.model.gguf.metadata import Metadata
from shardwise.model.gguf.rope import rope_parameters

logger = logging.getLogger(__name__)

Settings = dict[str, Any]
Tensors = Mapping[str, GgufTensor]

_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_MOST_BLOCKS = 1024


def _decoder(keys: Metadata, tensors: Tensors, *, partial_rope: bool = False) -> Settings:
    """What the architectures in Llama's style have in common."""
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    if keys.size("attention.value_length", head_size) != head_size:
        raise keys.invalid("attention.value_length", "differs from the keys' length")
    rotated = keys.size("rope.dimension_count", head_size)
    if rotated != head_size and not partial_rope:
        raise keys.invalid("rope.dimension_count", f"is {rotated}, and a head has {head_size} numbers")
    share = {"partial_rotary_factor": _share(rotated, head_size)} if partial_rope else {}
    return {
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(keys, tensors, rotated) | share,
    }


def _share(rotated: int, head_size: int) -> float:
    """transformers rounds the product down."""
    return rotated / head_size if int(rotated / head_size * head_size) == rotated else (rotated + 0.5) / head_size


def _biases(tensors: Tensors) -> Settings:
    return {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def _experts(keys: Metadata) -> Settings:
    return {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def _windows(keys: Metadata, period: int, window: int = 0) -> Settings:
    """Each `period`th block sees everything, and the others a sliding window."""
    window = keys.get("attention.sliding_window", int, window)
    period = keys.size("attention.sliding_window_pattern", period) if window else 1
    numbers = range(1, keys.size("block_count") + 1)
    return {
        "sliding_window": window or keys.size("context_length"),
        "layer_types": ["sliding_attention" if number % period else "full_attention" for number in numbers],
    }


def _llama(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    """Mistral too, whose sliding window the converter leaves out."""
    if keys.get("expert_count", int, 0):
        return "mixtral", _decoder(keys, tensors) | _experts(keys)
    return "llama", _decoder(keys, tensors) | _biases(tensors)


def _smollm3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "smollm3", _decoder(keys, tensors) | _biases(tensors) | {"no_rope_layer_interval": 4}


def _qwen2(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "qwen2", _decoder(keys, tensors)


def _qwen3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "qwen3", _decoder(keys, tensors)


def _qwen3_moe(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    own = {"moe_intermediate_size": keys.size("expert_feed_forward_length"), "norm_topk_prob": True}
    return "qwen3_moe", _decoder(keys, tensors) | _experts(keys) | own


def _olmoe(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    own = {"num_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}
    return "olmoe", _decoder(keys, tensors) | own


def _gemma(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "gemma", _decoder(keys, tensors)


def _query_scale(settings: Settings, blocks_of_27b: int) -> Settings:
    """The file does not hold it. Only the 27B models differ, and llama.cpp too tells them by their depth."""
    is_27b = settings["num_hidden_layers"] == blocks_of_27b
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    return settings | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    defaults = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    caps = {key: keys.get(key, float, default) for key, default in defaults.items()}
    return "gemma2", _query_scale(_decoder(keys, tensors), 46) | _windows(keys, 2, 4096) | caps


def _gemma3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    settings = _query_scale(_decoder(keys, tensors), 62) | _windows(keys, 6)
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return "gemma3_text", settings | {
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": sliding},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def _phi3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    return "phi3", _decoder(keys, tensors, partial_rope=True) | {
        "original_max_position_embeddings": original,
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


def _granite(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    if not keys.get("rope.scaling.finetuned", bool, True):
        raise keys.invalid("rope.scaling.finetuned", "is off, which for Granite means that it has no rotary positions")
    settings = _decoder(keys, tensors) | _biases(tensors)
    settings |= {
        "attention_multiplier": keys.get("attention.scale", float, 0.0) or settings["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float),
    }
    return ("granitemoe", settings | _experts(keys)) if keys.get("expert_count", int, 0) else ("granite", settings)


def _gpt_oss(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    settings = _decoder(keys, tensors) | _experts(keys) | _windows(keys, 2)
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"]["truncate"] = False  # as in every published config
    return "gpt_oss", settings | {"intermediate_size": keys.size("expert_feed_forward_length")}


def _gpt2(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "gpt2", {
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": keys.size("block_count"),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


def _gpt_neox(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    rotated = keys.size("rope.dimension_count")
    share = {"partial_rotary_factor": _share(rotated, keys.size("attention.key_length", width // heads))}
    return "gpt_neox", {
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "max_position_embeddings": keys.size("context_length"),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon", float),
        "use_parallel_residual": keys.get("use_parallel_residual", bool),
        "rope_parameters": rope_parameters(keys, tensors, rotated) | share,
    }


def _t5(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    gated, blocks = "enc.blk.0.ffn_gate.weight" in tensors, keys.size("block_count")
    keys.size("context_length"), keys.size("attention.value_length")  # T5 has no limit, and shapes are checked
    return "t5", {
        "d_model": keys.size("embedding_length"),
        "d_ff": keys.size("feed_forward_length"),
        "d_kv": keys.size("attention.key_length"),
        "num_layers": blocks,
        "num_decoder_layers": min(keys.size("decoder_block_count", blocks), _MOST_BLOCKS),
        "num_heads": keys.size("attention.head_count"),
        "relative_attention_num_buckets": keys.size("attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_rms_epsilon", float),
        "decoder_start_token_id": keys.get("decoder_start_token_id", int, 0),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        "tie_word_embeddings": not gated,  # to T5 this means that it scales its outputs, as only version 1.0 does
    }


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors], tuple[str, Settings]]] = {
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
    "t5": _t5,
}
"""By GGUF's names. Each gives transformers' model type, and the settings of its config."""


def architecture_of(contents: Contents) -> str:
    architecture = Metadata(contents.name, contents.metadata, "general.").get("architecture", str)
    if architecture not in ARCHITECTURES:
        raise ShardwiseError(
            f"{contents.name} has the architecture {architecture}, which cannot be read from GGUF.\n"
            f"Use the checkpoint that it was made from. Those that can be read are {', '.join(ARCHITECTURES)}."
        )
    return architecture


def config_of(contents: Contents, token_ids: Settings) -> Config:
    architecture, tensors = architecture_of(contents), contents.tensors
    keys = Metadata(contents.name, contents.metadata, f"{architecture}.")
    if "token_embd.weight" not in tensors:
        raise ShardwiseError(f"{contents.name} lacks token_embd.weight. Give a GGUF file that holds a whole model.")
    if keys.get("pooling_type", int, 0) or not keys.get("attention.causal", bool, True):
        raise ShardwiseError(f"{contents.name} is a model for embeddings or ranking. Give one that generates text.")
    if keys.size("block_count") > min(len(tensors), _MOST_BLOCKS):
        raise keys.invalid("block_count", f"is {keys.size('block_count')}, and there are {len(tensors)} tensors")
    model_type, settings = ARCHITECTURES[architecture](keys, tensors)
    if unread := [key for key in keys.unread() if not key.endswith(_WITHOUT_EFFECT)]:
        logger.warning("%s in %s has no effect on a %s model.", some_of(unread), contents.name, architecture)
    rows = {"vocab_size": tensors["token_embd.weight"].shape[0], "tie_word_embeddings": "output.weight" not in tensors}
    try:
        return AutoConfig.for_model(model_type, **rows | token_ids | settings)
    except Exception as error:  # configs validate themselves, with errors of many classes
        raise keys.invalid("*", f"is refused by transformers ({first_line(error)})") from error
