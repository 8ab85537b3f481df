"""Finds what a caller has changed in a built model, other than its config and weights."""

from collections.abc import Collection, Iterator
from functools import partial
from inspect import isroutine
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn

from shardwise.compat.aliases import Model
from shardwise.compat.building import tower_names

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# Ordinary use changes these: loading, training, resizing the embeddings, or naming a pad token in the config.
_INCIDENTAL = {"training", "gradient_checkpointing", "name_or_path", "warnings_issued", "all_tied_weights_keys"}
_INCIDENTAL |= {"vocab_size", "padding_idx", "pad_token_id", "in_features", "out_features", "num_embeddings"}
_MOVING = ("to", "cuda", "npu", "mlu", "sdaa", "musa", "xpu")  # Accelerate wraps these methods
_PLAIN = (bool, int, float, str, tuple, list, dict, set, type(None))


def stock_class(built: Model) -> Any:
    """The architecture that the model's class derives from. One that was written from scratch is its own."""
    published = (each for each in type(built).__mro__ if each.__module__.startswith(("transformers.", "transformers_")))
    whole = (each for each in published if issubclass(each, transformers.PreTrainedModel))
    return next((each for each in whole if issubclass(each, transformers.GenerationMixin)), type(built))


def edits_in(built: Model, stock: Model) -> Iterator[str]:
    """Describes each way in which `built` differs from `stock`, which was just made from the same config."""
    for subclass in (each for each in type(built).__mro__ if each not in type(stock).__mro__):
        for name, value in vars(subclass).items():
            if (isroutine(value) or isinstance(value, property)) and name != "__init__" and hasattr(stock, name):
                yield f"{subclass.__name__} overrides {name}"
    attention = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS.get(built.config._attn_implementation)
    if attention is not None and not _is_from(attention, "transformers.", "kernels."):
        yield f"its attention is {built.config._attn_implementation}"
    for name, weight in built.named_parameters():
        if any(getattr(weight, hooks, None) for hooks in _GRADIENT_HOOKS):
            yield f"{name} has a hook"
    yield from _in_tree(built, stock, "", tower_names(stock))


def _in_tree(module: nn.Module, stock: nn.Module, path: str, towers: Collection[str]) -> Iterator[str]:
    prefix = f"{path}." if path else ""
    if hasattr(stock, "set_attention_type"):  # BigBird changes its own attention for a short input
        cast(Any, stock).set_attention_type(module.attention_type)
    if any(len(_callers_hooks(module, kind)) > len(_callers_hooks(stock, kind)) for kind in _HOOKS):
        yield f"{path or 'the model'} has a hook"
    yield from (f"{prefix}{name} is replaced" for name in _patched_methods(module))
    yield from (f"{prefix}{name} is changed" for name in _changed_values(module, stock))
    for name in dict.fromkeys([*stock._modules, *module._modules]):
        child, own = module._modules.get(name), stock._modules.get(name)
        child = getattr(child, "_orig_mod", child)  # torch.compile changes no result
        if prefix + name in towers or child is own:
            continue
        if child is None or own is None:
            yield f"{prefix}{name} is {'removed' if child is None else 'added'}"
        elif type(child) is type(own) or type(child).__module__.startswith("bitsandbytes."):
            yield from _in_tree(child, own, prefix + name, towers)
        else:
            yield f"{prefix}{name} is a {type(child).__name__} in place of {type(own).__name__}"


def _is_from(function: Any, *packages: str) -> bool:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(packages)


def _callers_hooks(module: nn.Module, kind: str) -> list[Any]:
    """transformers adds hooks of its own, to record hidden states and for gradient checkpointing."""
    return [hook for hook in getattr(module, kind).values() if not _is_from(hook, "transformers.")]


def _patched_methods(module: nn.Module) -> Iterator[str]:
    attributes = vars(module)
    if "_loss_function" in attributes:
        yield "loss_function"
    only_moves = type(attributes.get("_hf_hook")).__name__ == "AlignDevicesHook"
    for name, value in attributes.items():
        method = getattr(type(module), name, None)
        if not isroutine(method) or name in _MOVING:
            continue
        value = getattr(value, "_torchdynamo_orig_callable", value)
        if name == "forward" and _is_from(value, "accelerate."):  # Trainer leaves its mixed precision on the model
            value = attributes.get("_original_forward", value)
        if name == "forward" and only_moves and _is_from(value, "accelerate."):
            value = attributes["_old_forward"]
        if getattr(value, "__func__", None) is not method or value.__self__ is not module:
            yield name


def _changed_values(module: nn.Module, stock: nn.Module) -> Iterator[str]:
    """The attributes and buffers that a state dict does not hold."""
    values = {name: value for name, value in vars(stock).items() if not name.startswith("_")}
    values |= {name: stock._buffers[name] for name in stock._non_persistent_buffers_set & stock._buffers.keys()}
    if any(kind in str(values.get("rope_type")) for kind in ("dynamic", "longrope")):  # these follow the input's length
        values = {name: value for name, value in values.items() if "original" in name or "inv_freq" not in name}
        values = {name: value for name, value in values.items() if not name.endswith("attention_scaling")}
    if type(stock).__name__ == "NllbMoeTop2Router":  # each pass sets this
        del values["expert_capacity"]
    for name, value in values.items():
        if name not in _INCIDENTAL and "cached" not in name and not _same(getattr(module, name, value), value):
            yield name


def _same(value: Any, stock: Any) -> bool:
    if isinstance(stock, Tensor):
        return isinstance(value, Tensor) and _same_numbers(value, stock)
    if isroutine(stock):
        return bool(getattr(value, "__code__", value) == getattr(stock, "__code__", stock))
    if isinstance(stock, tuple | list) and isinstance(value, tuple | list):
        return len(value) == len(stock) and all(map(_same, value, stock))
    if isinstance(stock, dict) and isinstance(value, dict):
        return all(_same(value.get(key), each) for key, each in stock.items())
    # A pass may leave a tensor where there was None.
    return not isinstance(stock, _PLAIN) or isinstance(value, Tensor) or bool(value == stock)


def _same_numbers(value: Tensor, stock: Tensor) -> bool:
    """The model may have been cast to half precision, and a table of positions grows with its input."""
    if value.is_meta or stock.is_meta:
        return True
    value = value[: len(stock)] if value.ndim == stock.ndim == 2 else value
    roundings = (stock, stock.bfloat16(), stock.half()) if stock.is_floating_point() else (stock,)
    found = value.detach().to("cpu", stock.dtype)
    return found.shape == stock.shape and any(torch.allclose(found, each.to(stock.dtype)) for each in roundings)
