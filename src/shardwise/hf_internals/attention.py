"""The registry of attention functions, and their masks."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor
from transformers import masking_utils

from shardwise.hf_internals.aliases import Model

ATTENTION = "shardwise"


def attention_name(model: Model) -> str:
    return str(model.config._attn_implementation)


def use_attention(model: Model, name: str) -> None:
    # Submodels, such as T5's stacks, hold copies of the config.
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = name


def register_attention(attend: Callable[..., Any], make_mask: Callable[..., Any]) -> None:
    transformers.AttentionInterface.register(ATTENTION, attend)
    masking_utils.AttentionMaskInterface.register(ATTENTION, make_mask)


def boolean_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    """[rows, 1, queries, keys] from a mask function's arguments; None if it is plain causal or full."""
    mask: Tensor | None = masking_utils.sdpa_mask(**arguments)
    return mask


def whole_mask(arguments: Mapping[str, Any]) -> Tensor:
    mask: Tensor = masking_utils.sdpa_mask(
        **{**arguments, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    )
    return mask


def is_plain_causal(rule: object) -> bool:
    return rule is masking_utils.causal_mask_function
