"""The table of GGUF's architectures. What a file leaves unsaid is what llama.cpp takes it to be."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import AutoConfig

from shardwise.compat import Config
from shardwise.errors import ShardwiseError, first_line, some_of
from shardwise.formats.gguf import gemma, orders
from shardwise.formats.gguf import settings as table
from shardwise.formats.gguf.contents import Contents
from shardwise.formats.gguf.metadata import Metadata
from shardwise.formats.gguf.settings import BIASES, DECODER, PARTLY_ROTATED, Key, Settings, experts, has, value_of

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_MOST_BLOCKS = 1024


@dataclass(frozen=True)
class Variant:
    """One of transformers' models, as a GGUF architecture stores it."""

    model_type: str
    settings: Settings
    """This is a table of the kind that `settings.py` describes."""
    order: orders.Orders = field(default_factory=dict)
    shifts_norms: bool = False
    """Whether its norms multiply by 1 + weight. The file then has that sum."""
    when: Any = True
    """This function of the file tells the variant from those that are listed after it."""
    requires: Mapping[str, Any] = field(default_factory=dict)
    """A file may leave these keys out, and transformers' model cannot follow any other value."""
    implied: tuple[str, ...] = ()
    """Keys that begin like this only repeat what the settings say, or are written and never used."""


def _ministral_rope(keys: Metadata) -> Settings:
    """Ministral 3 scales its queries by their position."""
    original = keys.size("rope.scaling.original_context_length")
    return table.rope(keys) | {"llama_4_scaling_beta": _BETA(keys), "original_max_position_embeddings": original}


def _gpt_oss_rope(keys: Metadata) -> Settings:
    found = table.rope(keys)
    return {"truncate": False} | found if found["rope_type"] == "yarn" else found  # as in every published config


_BETA, _IS_GATED = Key("attention.temperature_scale", float, 0.0), has("ffn_gate.weight")
_SIGMOID, _SOFTMAX = {"expert_gating_func": 2}, {"expert_gating_func": 1, "expert_weights_norm": False}
_NORMALISED = {"norm_topk_prob": True}
_GPT2 = {
    "n_embd": table.WIDTH,
    "n_inner": table.DENSE_WIDTH,
    "n_layer": table.blocks,
    "n_head": table.HEADS,
    "n_positions": table.CONTEXT,
    "layer_norm_epsilon": table.EPSILON,
}
_NEOX = table.SIZES | {
    "layer_norm_eps": table.EPSILON,
    "use_parallel_residual": Key("use_parallel_residual", bool),
    "rope_parameters": table.partial_rope,
}
_T5 = {
    "d_model": table.WIDTH,
    "d_ff": table.DENSE_WIDTH,
    "d_kv": Key("attention.key_length"),
    "num_layers": table.blocks,
    "num_decoder_layers": lambda keys: min(keys.size("decoder_block_count", keys.blocks), _MOST_BLOCKS),
    "num_heads": table.HEADS,
    "relative_attention_num_buckets": Key("attention.relative_buckets_count"),
    "layer_norm_epsilon": table.RMS_EPSILON,
    "decoder_start_token_id": Key("decoder_start_token_id", int, 0),
    "feed_forward_proj": lambda keys: "gated-gelu" if _IS_GATED(keys) else "relu",
    "tie_word_embeddings": lambda keys: not _IS_GATED(keys),  # T5 then scales its outputs, as only version 1.0 does
}
_PHI3 = PARTLY_ROTATED | {
    "original_max_position_embeddings": Key("rope.scaling.original_context_length", int, table.CONTEXT),
    "sliding_window": table.WINDOW,
}
_GPT_OSS = table.windows(2) | {"intermediate_size": table.EXPERT_WIDTH, "rope_parameters": _gpt_oss_rope}
_GLM = {
    "first_k_dense_replace": table.DENSE_BLOCKS,
    "attention_bias": has("attn_q.bias"),
    "use_qk_norm": has("q_norm.weight"),
}
_LFM2_EXPERTS = table.NARROW_EXPERTS | {
    "num_dense_layers": table.DENSE_BLOCKS,
    "use_expert_bias": has("exp_probs_b.bias"),
}
_QWEN35_MOE = {key: each for key, each in table.QWEN35.items() if key != "intermediate_size"} | table.WITH_SHARED_EXPERT
_V2_GROUPS = {"topk_method": lambda keys: "group_limited_greedy" if table.GROUPS(keys) > 1 else "greedy"}

_paired, _shifted = partial(Variant, order=orders.PAIRED), partial(Variant, shifts_norms=True)
_granite = partial(_paired, requires={"rope.scaling.finetuned": True})  # for Granite, this switches rotation on
_unrotated = partial(_paired, requires={"rope.scaling.finetuned": False}, implied=("rope.",))
_deepseek = partial(Variant, implied=("attention.head_count_kv", "attention.value_length"))
# Mistral is as Llama, because the converter leaves out its sliding window.
_LLAMA = [_paired("mixtral", DECODER | experts(), when=table.HAS_EXPERTS), _paired("llama", DECODER | BIASES)]
_GRANITE = [
    _granite("granitemoe", DECODER | table.GRANITE | experts(), when=table.HAS_EXPERTS),
    _granite("granite", DECODER | table.GRANITE),
]

ARCHITECTURES = {
    "deepseek2": [  # Kimi K2 and GLM-4.7-Flash compute as DeepSeek V3 does
        _deepseek("deepseek_v3", table.DEEPSEEK, when=has("exp_probs_b.bias"), requires=_SIGMOID),
        _deepseek("deepseek_v2", table.DEEPSEEK | _V2_GROUPS, requires=_SOFTMAX),
    ],
    "gemma": [_shifted("gemma", DECODER)],
    "gemma2": [_shifted("gemma2", gemma.GEMMA2)],
    "gemma3": [_shifted("gemma3_text", gemma.GEMMA3)],
    "gemma4": [Variant("gemma4_text", gemma.GEMMA4)],
    "glm4moe": [Variant("glm4_moe", PARTLY_ROTATED | table.ROUTED | _GLM, requires=_SIGMOID)],
    "gpt-oss": [Variant("gpt_oss", DECODER | experts() | _GPT_OSS, implied=("feed_forward_length",))],
    "gpt2": [Variant("gpt2", _GPT2)],
    "gptneox": [Variant("gpt_neox", _NEOX, orders.NEOX)],
    "granite": _GRANITE,
    "granitehybrid": [_unrotated("granitemoehybrid", table.GRANITE_HYBRID)],
    "granitemoe": _GRANITE,
    "lfm2": [Variant("lfm2", table.LFM2 | {"block_auto_adjust_ff_dim": False})],
    "lfm2moe": [Variant("lfm2_moe", table.LFM2 | _LFM2_EXPERTS | _NORMALISED, requires=_SIGMOID)],
    "llama": _LLAMA,
    "llama4": [Variant("llama4_text", table.LLAMA4)],
    "minimax-m2": [Variant("minimax_m2", PARTLY_ROTATED | experts(), requires=_SIGMOID, implied=("expert_feed",))],
    "mistral3": [_paired("ministral3", DECODER | {"rope_parameters": _ministral_rope}, when=_BETA), *_LLAMA],
    "nemotron_h": [_unrotated("nemotron_h", table.NEMOTRON_H)],
    "nemotron_h_moe": [_unrotated("nemotron_h", table.NEMOTRON_H | table.ROUTED | table.NEMOTRON_EXPERTS)],
    "olmoe": [Variant("olmoe", DECODER | experts("num_experts"))],
    "phi3": [Variant("phi3", _PHI3)],
    "qwen2": [Variant("qwen2", DECODER)],
    "qwen2moe": [Variant("qwen2_moe", DECODER | table.WITH_SHARED_EXPERT)],
    "qwen3": [Variant("qwen3", DECODER)],
    "qwen35": [_shifted("qwen3_5_text", table.QWEN35, orders.QWEN35)],
    "qwen35moe": [_shifted("qwen3_5_moe_text", _QWEN35_MOE, orders.QWEN35)],
    "qwen3moe": [Variant("qwen3_moe", DECODER | table.NARROW_EXPERTS | _NORMALISED)],
    "qwen3next": [_shifted("qwen3_next", table.QWEN3_NEXT | table.WITH_SHARED_EXPERT | _NORMALISED, orders.QWEN3_NEXT)],
    "smollm3": [_paired("smollm3", DECODER | BIASES | {"no_rope_layers": table.rope_pattern})],
    "t5": [Variant("t5", _T5, implied=("context_length", "attention.value_length"))],
}
"""The variants of each architecture, by GGUF's name for it."""


def architecture_of(contents: Contents) -> str:
    architecture = Metadata(contents.name, contents.metadata, "general.").get("architecture", str)
    if architecture not in ARCHITECTURES:
        raise ShardwiseError(
            f"{contents.name} has the architecture {architecture}, which cannot be read from GGUF.\n"
            f"Use the checkpoint that it was made from. Those that can be read are {', '.join(ARCHITECTURES)}."
        )
    return architecture


def config_of(contents: Contents, token_ids: Settings) -> tuple[Config, Variant]:
    architecture, tensors = architecture_of(contents), contents.tensors
    keys = Metadata(contents.name, contents.metadata, f"{architecture}.", tensors)
    if "token_embd.weight" not in tensors:
        raise ShardwiseError(f"{contents.name} lacks token_embd.weight. Give a GGUF file that holds a whole model.")
    if keys.get("pooling_type", int, 0) or not keys.get("attention.causal", bool, True):
        raise ShardwiseError(f"{contents.name} is a model for embeddings or ranking. Give one that generates text.")
    if keys.size("block_count") > min(len(tensors), _MOST_BLOCKS):
        raise keys.invalid("block_count", f"is {keys.size('block_count')}, and there are {len(tensors)} tensors")
    variant = next(each for each in ARCHITECTURES[architecture] if value_of(each.when, keys))
    for key, needed in variant.requires.items():
        if (found := keys.get(key, type(needed), needed)) != needed:
            raise keys.invalid(key, f"is {found}, and a {variant.model_type} model needs {needed}")
    settings = {name: value_of(setting, keys) for name, setting in variant.settings.items()}
    if unread := keys.unread(_WITHOUT_EFFECT + variant.implied):
        logger.warning("%s in %s has no effect on a %s model.", some_of(unread), contents.name, architecture)
    rows = {"vocab_size": tensors["token_embd.weight"].shape[0], "tie_word_embeddings": "output.weight" not in tensors}
    try:
        return AutoConfig.for_model(variant.model_type, **rows | token_ids | settings), variant
    except Exception as error:  # configs validate themselves, with errors of many classes
        raise keys.invalid("*", f"is refused by transformers ({first_line(error)})") from error
