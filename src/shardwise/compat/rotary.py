"""Rotary positions whose scaling depends on the length of the sequence."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from shardwise.compat.aliases import Model
from shardwise.compat.patching import set_attributes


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
