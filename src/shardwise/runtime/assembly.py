"""Builds the root module for a spec, with every fast path that the probe finds correct for its architecture."""

import gc
from weakref import WeakSet

import torch
from torch import nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.model.lora.layers import lora_of
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import find_structure
from shardwise.model.towers import drop_towers
from shardwise.runtime.layers.attention.interface import use_shared_attention
from shardwise.runtime.layers.dropout import CheapDropout
from shardwise.runtime.layers.experts import use_sourced_experts
from shardwise.runtime.layers.fused import TanhGelu, fuse_norms
from shardwise.runtime.layers.linear import SourcedConv1D, SourcedLinear, use_own_adapter_layers
from shardwise.runtime.layers.tiles import tile_blocks
from shardwise.runtime.probe import probe
from shardwise.runtime.root import Autocast, FastPaths, Root

_OUR_LAYERS: dict[type, type] = {nn.Linear: SourcedLinear, Conv1D: SourcedConv1D, nn.Dropout: CheapDropout}
_OUR_LAYERS |= dict.fromkeys([NewGELUActivation, FastGELUActivation], TanhGelu)
_LARGE = 2_000_000  # parameters
_large_modules = WeakSet[nn.Module]()


def assemble(
    spec: ModelSpec, dtype: torch.dtype, fast: FastPaths | None = None, autocast: Autocast | None = None
) -> Root:
    """The root's weights are on the meta device until a layout gives them storage."""
    model = drop_towers(spec.skeleton(dtype))
    structure = find_structure(model, spec.sources)
    fast = fast or probe(spec, structure)
    if fast.experts:
        use_sourced_experts(model)
    elif any(weight.active_experts for weight in structure.weights):
        if any(lora_of(module, name) for module in model.modules() for name in compat.expert_stacks(module)):
            raise ShardwiseError(
                f"The experts of {spec.name} compute in a way of their own, so LoRA cannot be added to them.\n"
                "Leave them out of --lora-target-parameters."
            )
        structure = find_structure(model, spec.sources, experts=False)
    for module in model.modules():  # Subclasses of these layers are left alone, as they may have their own forward.
        if ours := _OUR_LAYERS.get(type(module)):
            module.__class__ = ours
    use_own_adapter_layers(model)
    fuse_norms(model)
    if fast.attention:
        use_shared_attention(model)
    else:
        compat.use_attention(model, "eager")
    if fast.tiles:
        tile_blocks(model, structure)
    root = Root(model, structure, fast, autocast, spec.router_aux_loss_coef, spec.undropped).eval()
    if structure.parameters >= _LARGE:
        _large_modules.update(model.modules())
    return root


def free_dropped_models() -> None:
    """Collect garbage if a large model may be waiting for it.

    Its modules form reference cycles, so only a full collection frees them, and that is too slow to run every time.
    """
    if _large_modules:
        gc.collect()
