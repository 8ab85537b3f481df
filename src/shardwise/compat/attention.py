"""The registry of attention functions, their masks, and the positions that they see."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import masking_utils

from shardwise.compat.aliases import Model
from shardwise.compat.patching import set_attributes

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


def latent_attentions(model: nn.Module) -> list[Any]:
    """The attention modules that cache a latent and a rotary key, and expand them with their `kv_b_proj`."""
    return [module for module in model.modules() if is_latent_attention(module)]


def is_latent_attention(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")


def latent_sizes(attention: Any) -> tuple[int, int]:
    """How many numbers it caches for a token, and how many the keys of all heads have once they are expanded."""
    rotary = attention.qk_rope_head_dim
    return attention.kv_lora_rank + rotary, attention.num_heads * (attention.qk_nope_head_dim + rotary)


def wrap_latent_expansion(attention: Any, wrapper: Callable[..., Any]) -> None:
    attention.expand_kv = partial(wrapper, attention.expand_kv)


def rotary_modules(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "original_max_seq_len")]


def reset_rotary(rotary: Any) -> None:
    """Dynamic scaling caches the frequencies of the longest sequence so far. This brings the original ones back."""
    for name in [name for name in vars(rotary) if name.endswith("max_seq_len_cached")]:
        if getattr(rotary, name) > rotary.original_max_seq_len:
            prefix = name.removesuffix("max_seq_len_cached")
            original = getattr(rotary, f"{prefix}original_inv_freq")
            set_attributes(rotary, {name: rotary.original_max_seq_len, f"{prefix}inv_freq": original})


def drops_cache_for_long_rope(model: Model) -> bool:
    """Whether `generate` reads the whole sequence again once it outgrows LongRoPE's short factors, as for Phi-3."""
    setting = "original_max_position_embeddings"
    hook = inspect.unwrap(type(model).prepare_inputs_for_generation)
    return setting in hook.__code__.co_names and hasattr(model.config, setting)


@contextmanager
def rotary_as_if_at(model: Model, position: int) -> Iterator[None]:
    """Rotary modules choose their scaling by the highest position in a pass. This adds one, and cuts it off again."""

    def extend(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": nn.functional.pad(kwargs["position_ids"], (0, 1), value=position)}
        return (args[0], nn.functional.pad(args[1], (0, 1), value=position), *args[2:]), kwargs

    def cut(_: nn.Module, _args: object, tables: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
        # They are cos and sin, or complex numbers, as [rows, positions, size].
        return tables[:, :-1] if isinstance(tables, Tensor) else tuple(table[:, :-1] for table in tables)

    with ExitStack() as hooks:
        for rotary in rotary_modules(model):
            hooks.enter_context(rotary.register_forward_pre_hook(extend, with_kwargs=True))
            hooks.enter_context(rotary.register_forward_hook(cut))
        yield
