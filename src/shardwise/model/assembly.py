"""Builds the root module for a blueprint, with every fast path that the architecture is right with."""

import gc
from weakref import WeakSet

import torch

from shardwise.model import internals
from shardwise.model.activations import fuse_activations
from shardwise.model.anatomy import find_anatomy
from shardwise.model.attention import use_shared_attention
from shardwise.model.blueprint import Blueprint
from shardwise.model.dropout import use_cheap_dropout
from shardwise.model.linear import use_sourced_linears
from shardwise.model.norms import fuse_norms
from shardwise.model.probe import probe
from shardwise.model.root import FastPaths, Root

_LARGE = 2_000_000  # parameters
_large_modules = WeakSet[torch.nn.Module]()


def assemble(blueprint: Blueprint, dtype: torch.dtype, fast: FastPaths | None = None) -> Root:
    """It has no weights until a layout gives it some."""
    model = blueprint.skeleton(dtype)
    anatomy = find_anatomy(model, blueprint.sources)
    fast = fast or probe(blueprint, anatomy)
    use_sourced_linears(model)
    fuse_activations(model)
    fuse_norms(model)
    use_cheap_dropout(model)
    if fast.attention:
        use_shared_attention(model)
    else:
        internals.use_attention(model, "eager")
    root = Root(model, anatomy, fast).eval()
    if anatomy.parameters >= _LARGE:
        _large_modules.update(model.modules())
    return root


def free_dropped_models() -> None:
    """A model's modules refer to themselves, so only a full collection frees it. That is too slow to do for nothing."""
    if _large_modules:
        gc.collect()
