"""Finds the parameters that are adapted, and converts their matrices between PEFT's layout and ours.

For E experts and rank r, PEFT stores A as [E * r, in] and B as [out, r * E]. We keep one pair for each expert:
`left` is [E, rows, r] and `right` is [E, r, columns], so that `left @ right` has the parameter's own shape.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.compat import Model, expert_stacks
from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.model.lora.config import ending_in
from shardwise.model.towers import inside
from shardwise.options.training import LoraOptions
from shardwise.weights.sources import Computed, TensorSource

Pair = tuple[TensorSource, TensorSource]

_Shape = tuple[int, ...]
_OPTION = "--lora-target-parameters"


@dataclass(frozen=True)
class Target:
    module: str
    attribute: str
    shape: tuple[int, ...]
    flipped: bool
    """Whether PEFT takes its matrices to be [in, out]."""
    depth: int
    """PEFT wraps a module once for each adapted parameter. This many wrappers are around this one's."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"

    @property
    def keys(self) -> tuple[str, str]:
        """Of A and B in PEFT's files."""
        wrapper = self.module + ".base_layer" * self.depth
        return f"{wrapper}.lora_A.weight", f"{wrapper}.lora_B.weight"

    @property
    def our_names(self) -> tuple[str, str]:
        return f"{self.module}.lora_{self.attribute}.left", f"{self.module}.lora_{self.attribute}.right"

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    def peft_shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        outputs, inputs = self.shape[-2:][:: -1 if self.flipped else 1]
        return (self.experts * rank, inputs), (outputs, rank * self.experts)

    def as_we_have_them(self, down: TensorSource, up: TensorSource) -> Pair:
        """Returns `left` and `right`, from A and B."""
        rank, (*stacked, rows, columns) = down.length // self.experts, self.shape
        left, right = (*stacked, rows, rank), (*stacked, rank, columns)
        a, b = (self.experts, rank, -1), (-1, rank, self.experts)
        if self.flipped:
            return _permuted(down, a, (0, 2, 1), left), _permuted(up, b, (2, 1, 0), right)
        return _permuted(up, b, (2, 0, 1), left), _permuted(down, a, (0, 1, 2), right)

    def as_peft_has_them(self, left: TensorSource, right: TensorSource) -> Pair:
        """Returns A and B, from `left` and `right`."""
        down, up = self.peft_shapes(rank := left.shape[-1])
        of_left, of_right = (self.experts, -1, rank), (self.experts, rank, -1)
        if self.flipped:
            return _permuted(left, of_left, (0, 2, 1), down), _permuted(right, of_right, (2, 1, 0), up)
        return _permuted(right, of_right, (0, 1, 2), down), _permuted(left, of_left, (1, 2, 0), up)


def _permuted(source: TensorSource, view: _Shape, dims: _Shape, shape: _Shape) -> TensorSource:
    def compute() -> Tensor:
        return source.read(torch.float32).reshape(view).permute(dims).contiguous().view(shape)

    return Computed(shape, torch.float32, compute, overhead=source.overhead + 2 * source.nbytes)


def find_targets(model: Model, endings: Collection[str]) -> list[Target]:
    """Finds the parameters that PEFT adapts for these `target_parameters`."""
    targets = []
    for owner, module in model.named_modules() if endings else ():
        own = ending_in((name for name, _ in module.named_parameters(owner, recurse=False)), endings)
        for number, name in enumerate(own):
            shape = tuple(model.get_parameter(name).shape)
            flipped = len(shape) == 3 and bool(getattr(module, "is_transposed", False))
            targets.append(Target(owner, name.rpartition(".")[2], shape, flipped, depth=len(own) - 1 - number))
    return targets


def chosen_targets(model: Model, options: LoraOptions, layers: Sequence[str], in_full: Sequence[str]) -> list[Target]:
    """For training. `layers` get LoRA already, and the modules `in_full` are trained whole."""
    for ending in options.lora_target_parameters:
        if not find_targets(model, [ending]):
            adaptable = (name for name, _ in model.named_parameters() if _can_adapt(model, name))
            known = sorted({".".join(name.split(".")[-2:]) for name in adaptable})
            has = f"It has: {', '.join(known)}." if known else "It has no stacked experts, so leave the option out."
            raise ShardwiseError(
                f"{_OPTION} names {ending}, which this model lacks.{did_you_mean(ending, known)} {has}"
            )
    targets = find_targets(model, options.lora_target_parameters)
    if targets and options.lora_dropout:
        raise ShardwiseError(f"PEFT cannot load an adapter with both {_OPTION} and --lora-dropout.\nLeave one out.")
    adapted = {*layers, *(target.module for target in targets)}
    for target in targets:
        if not _can_adapt(model, target.name):
            raise ShardwiseError(
                f"{_OPTION} names {target.name}, which is neither a stack of experts nor a block's bare matrix.\n"
                "Name a linear layer in --lora-target-modules, and anything else in --lora-modules-to-save."
            )
        overlaps = target.module in layers or any(name.startswith(f"{target.module}.") for name in adapted)
        if overlaps or inside(target.name, in_full):
            raise ShardwiseError(
                f"{_OPTION} names {target.name}, and another option trains {target.module} or a part of it.\n"
                "Leave one out."
            )
    return targets


def _can_adapt(model: Model, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    if attribute in expert_stacks(module):
        return True
    is_layer = type(module) in (nn.Linear, Conv1D) or isinstance(module, nn.Embedding)
    in_block = any(part.isdigit() for part in owner.split("."))
    return in_block and not is_layer and model.get_parameter(name).ndim == 2
