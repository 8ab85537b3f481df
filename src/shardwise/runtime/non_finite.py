"""Finds the module in which numbers first stop being finite."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.errors import ShardwiseError
from shardwise.runtime.root import Root


def explain_non_finite(root: Root, run: Callable[[], object]) -> ShardwiseError:
    found: list[tuple[str, torch.dtype]] = []

    def check(name: str, values: object) -> None:
        first = values[0] if isinstance(values, tuple) and values else values
        if not found and isinstance(first, Tensor) and not first.isfinite().all():
            found.append((name, first.dtype))

    def before(name: str, _module: nn.Module, args: object) -> None:
        check(name.rpartition(".")[0] or name, args)  # the parent computed it between its children

    def after(name: str, _module: nn.Module, _args: object, output: object) -> None:
        check(name, output)

    with ExitStack() as hooks:
        for name, module in root.model.named_modules():
            if name:
                hooks.enter_context(module.register_forward_pre_hook(partial(before, name)))
                hooks.enter_context(module.register_forward_hook(partial(after, name)))
        run()
    dtype = root.autocast_dtype or root.model.config.dtype
    name, dtype = found[0] if found else (root.structure.head or "the head", dtype)
    if torch.float16 in (dtype, root.autocast_dtype):
        remedy = "float16 overflows past 65504. Use --dtype bfloat16 or --dtype float32."
    elif root.training:
        remedy = "Lower --learning-rate, or check that the checkpoint's weights are finite."
    else:
        remedy = "The checkpoint's weights may be damaged. Fetch them again."
    return ShardwiseError(f"NaN or infinity first appears in {name}.\n{remedy}")
