"""transformers' config for each GGUF architecture. What a file leaves unsaid is what llama.cpp takes it to be."""

import logging
from collections.abc import Callable
from functools import partial

from transformers import AutoConfig

from shardwise.compat import Config
from shardwise.errors import ShardwiseError, first_line, some_of
from shardwise.formats.gguf import gemma, qwen
from shardwise.formats.gguf.contents import Contents
from shardwise.formats.gguf.metadata import Metadata
from shardwise.formats.gguf.rope import rope_parameters
from shardwise.formats.gguf.settings import Settings, Tensors, biases, decoder, experts, rotated_share, windows

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_MOST_BLOCKS = 1024


def _plain(model_type: str, keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return model_type, decoder(keys, tensors)


def _llama(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    """Mistral too, whose sliding window the converter leaves out."""
    if keys.get("expert_count", int, 0):
        return "mixtral", decoder(keys, tensors) | experts(keys)
    return "llama", decoder(keys, tensors) | biases(tensors)


def _smollm3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    own: Settings = {"no_rope_layer_interval": 4}
    if "attention.rope_pattern" in keys:
        own["no_rope_layers"] = list(map(int, keys.by_block("attention.rope_pattern", bool)))  # 1 is for rotated
    return "smollm3", decoder(keys, tensors) | biases(tensors) | own


def _mistral3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    """Ministral 3 scales its queries by their position. Mistral Small 3 is as Llama."""
    if not (beta := keys.get("attention.temperature_scale", float, 0.0)):
        return _llama(keys, tensors)
    settings = decoder(keys, tensors)
    original = keys.size("rope.scaling.original_context_length")
    settings["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return "ministral3", settings


def _olmoe(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    return "olmoe", decoder(keys, tensors) | experts(keys, "num_experts")


def _phi3(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    return "phi3", decoder(keys, tensors, partial_rope=True) | {
        "original_max_position_embeddings": original,
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
    }


def _granite(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    if not keys.get("rope.scaling.finetuned", bool, True):
        raise keys.invalid("rope.scaling.finetuned", "is off, which for Granite means that it has no rotary positions")
    settings = decoder(keys, tensors) | biases(tensors)
    settings |= {
        "attention_multiplier": keys.get("attention.scale", float, 0.0) or settings["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", float, 1.0),
        "residual_multiplier": keys.get("residual_scale", float, 1.0),
        "logits_scaling": keys.get("logit_scale", float),
    }
    return ("granitemoe", settings | experts(keys)) if keys.get("expert_count", int, 0) else ("granite", settings)


def _gpt_oss(keys: Metadata, tensors: Tensors) -> tuple[str, Settings]:
    settings = decoder(keys, tensors) | experts(keys) | windows(keys, 2)
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"].setdefault("truncate", False)  # as in every published config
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
    share = {"partial_rotary_factor": rotated_share(rotated, keys.size("attention.key_length", width // heads))}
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
    "gemma": partial(_plain, "gemma"),
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen2": partial(_plain, "qwen2"),
    "qwen2moe": qwen.qwen2_moe,
    "qwen3": partial(_plain, "qwen3"),
    "qwen3moe": qwen.qwen3_moe,
    "qwen35": qwen.qwen35,
    "qwen35moe": qwen.qwen35_moe,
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
