"""The registry of attention functions, and their masks."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import masking_utils

from shardwise.compat.aliases import Model

ATTENTION = "shardwise"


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


def is_plain_causal(rule: object) -> bool:
    return rule is masking_utils.causal_mask_function


def of_queries(arguments: Mapping[str, Any], queries: slice) -> dict[str, Any]:
    """The arguments of the mask for only some consecutive queries."""
    start, stop, _ = queries.indices(arguments["q_length"])
    return {**arguments, "q_length": stop - start, "q_offset": arguments["q_offset"] + start}


def longest_shared_row(model: Model) -> float:
    """Past this many tokens, Llama 4 and Inkling scale a query by its place in the row, which padding would change."""
    tuned = (module for module in model.modules() if getattr(module, "attn_temperature_tuning", False))
    floor = getattr(model.config.get_text_config(), "log_scaling_n_floor", None) or math.inf
    return float(min([floor, *(module.floor_scale - 1 for module in tuned)]))


def latent_attentions(model: nn.Module) -> list[nn.Module]:
    """The attention modules that cache a latent and a rotary key, and expand them to keys and values."""
    return [module for module in model.modules() if is_latent_attention(module)]


def is_latent_attention(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def latent_projection(attention: Any) -> Any:
    """The linear layer from a latent to each head's unrotated key and value."""
    return attention.kv_b_proj


def latent_sizes(attention: Any) -> tuple[int, int]:
    """How many numbers it caches for a token, and how many the keys of all heads have once they are expanded."""
    rotary = attention.qk_rope_head_dim
    return attention.kv_lora_rank + rotary, attention.num_heads * (attention.qk_nope_head_dim + rotary)


def wrap_latent_expansion(attention: Any, wrapper: Callable[..., Any]) -> None:
    attention.expand_kv = partial(wrapper, attention.expand_kv)
