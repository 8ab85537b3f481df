"""How much activation memory a token takes, found by tracing the model's own modules on meta tensors."""

import logging
import math
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise import compat
from shardwise.machine.capabilities import capabilities, traced_for
from shardwise.machine.process import setting
from shardwise.model.structure import Structure, Unit
from shardwise.runtime.examples import Example, LengthShares
from shardwise.runtime.hooks import PassEnded
from shardwise.runtime.layers.adapters import using_adapters
from shardwise.runtime.layers.attention.interface import in_place_of_attention
from shardwise.runtime.root import Root
from shardwise.runtime.scoring import score_examples

logger = logging.getLogger(__name__)

aten = torch.ops.aten
_FLOAT = 4
_ROUTER_COPIES = 5  # the logits, those in the examples' order, the model's softmax and ours, and a gradient
_LONGEST_SCAN = 64
_LONGEST_TRACE = 1 << 20  # the ids of a traced example are real, so their number must be bounded


@dataclass(frozen=True)
class Footprint:
    """Activation bytes for each token, at a given sequence length."""

    passing: int
    """The peak of temporary tensors, not counting what blocks save for backward."""
    kept: Mapping[str | None, int]
    """What a block of each stack keeps for backward."""
    traced: bool
    forward_only: Collection[str] = ()
    """Names the blocks that backward does not reach, which keep nothing."""
    whole: int = 0
    """What a pass in tiles holds for all of its tokens. The other sizes then apply only to those of one tile."""

    def scaled(self, factor: float) -> "Footprint":
        kept = {stack: math.ceil(size * factor) for stack, size in self.kept.items()}
        return replace(self, passing=math.ceil(self.passing * factor), kept=kept)


def bound(structure: Structure, length: int, *, training: bool) -> Footprint:
    """A generous upper bound from the weights' shapes alone, which needs no trace."""
    blocks, spread = structure.blocks or structure.units, structure.experts_per_token
    scores = length * (4 * structure.heads + 12) * _FLOAT
    widest = max(max(weight.shape) for unit in blocks for weight in unit.weights if weight.shape)
    ends = max(sum(sum(weight.shape[-2:]) for weight in unit.weights if len(weight.shape) > 1) for unit in blocks)
    kept = (ends * spread + 6 * structure.width) * _FLOAT + scores
    passing = (4 * widest + 10 * structure.width) * spread * _FLOAT + scores
    return Footprint(
        passing, {unit.stack: kept * training for unit in blocks}, False, (), 24 * structure.width * _FLOAT
    )


def router_bytes(structure: Structure) -> int:
    """What the load-balancing loss holds for each token, from the forward pass until backward reaches each router."""
    counts = ((weight.shape[0] for weight in unit.weights if len(weight.shape) == 3) for unit in structure.blocks)
    return _ROUTER_COPIES * _FLOAT * sum(max(each, default=0) for each in counts)


def trace(
    build: Callable[[], Root], length: int, length_shares: LengthShares, kind: str, *, training: bool
) -> Footprint | None:
    """Measure a forward pass on meta tensors. None if the model's shapes depend on its tensors' values.

    `build` returns a root without weights, which the trace modifies. `kind` is the type of the device that will
    compute.
    """
    if length > _LONGEST_TRACE:
        return None
    root = build().to("meta").train(training)
    # The first Mamba loops over the tokens in Python, which is slow to trace. Its memory for each token does not depend
    # on their number, and that of our attention depends on it only through the mask, which is added below.
    longest = _LONGEST_SCAN if root.fast.attention and 1 in compat.scan_chunks(root.model) else length
    masks, length = _FLOAT * max(length - longest, 0), min(length, longest)
    meter, kept = _Meter(), dict[str | None, int]()
    _keep_first_blocks(root)
    for unit in root.structure.blocks:
        with suppress(AttributeError):
            block = root.model.get_submodule(unit.name)
            block.register_forward_pre_hook(meter.enter_block)
            block.register_forward_hook(partial(meter.leave_block, kept, unit))
    root.model.get_output_embeddings().register_forward_pre_hook(_stop)
    inputs, labels = (
        [2] * max(math.ceil(length * share), 1)
        for share in (length_shares if root.structure.is_encoder_decoder else (1, 1))
    )
    adapters = using_adapters(torch.zeros(1, dtype=torch.long, device="meta"))
    gradients, attention = torch.set_grad_enabled(training), setting(in_place_of_attention, meter.attend)
    try:
        with gradients, setting(traced_for, kind), attention, _FusedAttention(), adapters, meter, suppress(PassEnded):
            score_examples([Example(inputs, labels)], root, torch.device("meta"))
    except Exception:  # an operation that needs real values can raise anything on meta tensors
        logger.debug("The model cannot be traced.", exc_info=True)
        return None
    passing = meter.peak - meter.kept_in_all if training else meter.peak
    if training:  # backward holds a block's temporaries again, and their gradients
        passing += max(kept.values(), default=0) // 2
    return Footprint(
        -(-passing // length) + 2 * masks,
        {stack: (-(-size // length) + masks) * training for stack, size in kept.items()},
        traced=True,
        forward_only={unit.name for unit in root.structure.blocks if unit.stack not in kept} | meter.forward_only,
        # Attention's tensors exist twice: joined and as tiles, or with their gradients. The last norm is not tiled.
        whole=-(-(meter.around + max(2 * meter.attending, 5 * length * root.structure.width * _FLOAT)) // length),
    )


def _keep_first_blocks(root: Root) -> None:
    """Keeps one block of each kind, and one more, since the first that is trained needs no gradient for its input."""
    for stack in {unit.stack for unit in root.structure.blocks}:
        kinds = [[(w.shape, w.trained) for w in unit.weights] for unit in root.structure.blocks if unit.stack == stack]
        if len(kinds) == len(blocks := root.model.get_submodule(stack)):
            del blocks[max(map(kinds.index, kinds)) + 2 :]


def _stop(_module: nn.Module, _args: object) -> None:
    """Ends the trace at the head. The head and the loss are our own code, so their memory is known without a trace."""
    raise PassEnded


class _Meter(TorchDispatchMode):
    """Counts the bytes of the storages that operations make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self.kept_in_all = self._at_entry = self.around = self.attending = 0
        self.forward_only = set[str]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            return False  # models ask "is nothing padded?", and False takes the path that needs more memory
        result = operation(*args, **(kwargs or {}))
        seen = {leaf.untyped_storage()._cdata for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        for storage in (
            leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_meta
        ):
            if storage._cdata not in seen:
                seen.add(storage._cdata)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def enter_block(self, _module: nn.Module, _args: object) -> None:
        self._at_entry, self.around = self.live, self.around or self.live

    def attend(self, attention: Callable[..., Tensor], *states: Tensor) -> Tensor:
        """Measures attention's inputs, temporaries and output."""
        before, peak, self.peak = self.live, self.peak, self.live
        output = attention(*states)
        self.attending = max(self.attending, self.peak - before + sum(each.nbytes for each in states))
        self.peak = max(self.peak, peak)
        return output

    def leave_block(self, kept: dict[str | None, int], unit: Unit, _block: object, _args: object, output: Any) -> None:
        if not any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(output)):
            self.forward_only.add(unit.name)
            return
        kept[unit.stack] = max(kept.get(unit.stack, 0), self.live - self._at_entry)
        self.kept_in_all += self.live - self._at_entry


class _FusedAttention(TorchFunctionMode):
    """Traces attention as the fused kernel of a real run. On meta tensors torch would materialise the scores."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention and len(args) == 5:  # as our attention calls it
            query, key, value, bias, dropout = args
            if (not dropout or capabilities(traced_for.get()).fused_attention) and not (
                bias is not None and bias.requires_grad
            ):
                return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias)[0]
        return function(*args, **(kwargs or {}))
