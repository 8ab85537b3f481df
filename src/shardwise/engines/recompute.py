"""Gradient checkpointing around each block. Weights are fetched inside it, so recomputing streams too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from shardwise.runtime.root import Root


def checkpoint_blocks(root: Root) -> None:
    for unit in root.structure.blocks:
        for block in {root.model.get_submodule(name) for name in unit.modules}:
            block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
