"""Builds the root module for a spec, with every fast path that the probe finds correct for its architecture."""

import gc
from weakref import WeakSet

import torch

from shardwise import hf_internals
from shardwise.layers.activations import fuse_activations
from shardwise.layers.attention import use_shared_attention
from shardwise.layers.dropout import use_cheap_dropout
from shardwise.layers.linear import use_sourced_linears
from shardwise.layers.norms import fuse_norms
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import find_structure
from shardwise.runtime.probe import probe
from shardwise.runtime.root import Autocast, FastPaths, Root

_LARGE = 2_000_000  # parameters
_large_modules = WeakSet[torch.nn.Module]()


def assemble(
    spec: ModelSpec, dtype: torch.dtype, fast: FastPaths | None = None, autocast: Autocast | None = None
) -> Root:
    """The root's weights are on the meta device until a layout gives them storage."""
    model = spec.skeleton(dtype)
    structure = find_structure(model, spec.sources)
    fast = fast or probe(spec, structure)
    use_sourced_linears(model)
    fuse_activations(model)
    fuse_norms(model)
    use_cheap_dropout(model)
    if fast.attention:
        use_shared_attention(model)
    else:
        hf_internals.use_attention(model, "eager")
    root = Root(model, structure, fast, autocast).eval()
    if structure.parameters >= _LARGE:
        _large_modules.update(model.modules())
    return root


def free_dropped_models() -> None:
    """Collect garbage if a large model may be waiting for it.

    Its modules form reference cycles, so only a full collection frees them, and that is too slow to run every time.
    """
    if _large_modules:
        gc.collect()
