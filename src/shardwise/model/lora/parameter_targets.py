"""Finds the bare parameters that are adapted, such as stacked experts, and converts and merges PEFT's matrices.

For E experts and rank r, PEFT stores A as [E * r, in] and B as [out, r * E]. We keep one pair for each expert:
`left` is [E, rows, r] and `right` is [E, r, columns], so that `left @ right` has the parameter's own shape.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Model, expert_stacks
from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.model.lora.config import LoraSettings, ending_in, refusal, wrong_base
from shardwise.model.spec import ModelSpec
from shardwise.model.towers import inside
from shardwise.options.training import LoraOptions
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Stacked, experts_of
from shardwise.weights.sources import Computed, TensorSource

Pair = tuple[TensorSource, TensorSource]

_Shape = tuple[int, ...]
_OPTION = "--lora-target-parameters"
_Factors = tuple[Tensor, Tensor]

_OF_ONE_EXPERT = re.compile(r"(?P<layer>.+\.experts\.(?P<expert>\d+)\.\w+)\.lora_A\.weight")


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


class _PlusReadProduct(PlusProduct):
    """One expert, whose factors are asked for each time."""

    def __init__(self, base: TensorSource, factors: Callable[[], _Factors], expert: int, pair: Pair) -> None:
        TensorSource.__init__(self, base.shape, torch.float32, base)
        self.base, self._factors, self._expert = base, factors, expert
        self.overhead += 2 * (self.tile_bytes + sum(each.overhead for each in pair))
        self.packed_bytes = base.packed_bytes and base.packed_bytes + sum(each.row_bytes for each in pair)

    @property
    def left(self) -> Tensor:  # type: ignore[override]
        return self._factors()[0][self._expert]

    @property
    def right(self) -> Tensor:  # type: ignore[override]
        return self._factors()[1][self._expert]


def _read_factors(left: TensorSource, right: TensorSource, scale: float) -> _Factors:
    return left.read().mul_(scale), right.read()


class ParameterUpdates:
    """Merges updates one expert at a time, as they are read.

    Each method takes its tensors out of `stored`, and gives merged sources by the model's own names.
    """

    def __init__(self, model: Model, base: ModelSpec, settings: LoraSettings, name: str, *, read_once: bool) -> None:
        self._model, self._base, self._settings, self._name = model, base, settings, name
        # Weights are read in order, so one stack's factors are enough at a time.
        self._latest = lru_cache(maxsize=1)(_read_factors) if read_once else None

    def of_parameters(self, stored: dict[str, TensorSource]) -> dict[str, TensorSource]:
        """For PEFT's `target_parameters`."""
        endings, merged = self._settings.target_parameters, {}
        targets = find_targets(self._model, endings)
        if endings and not targets:
            raise wrong_base(self._name, f"adapts {endings[0]}, which {self._base.name} does not have")
        for target in targets:
            if all(key in stored for key in target.keys):
                merged[target.name] = self._merged(target, *map(stored.pop, target.keys))
            elif not any(key.startswith(f"{target.module}.0.") for key in stored):
                raise wrong_base(self._name, f"has no matrices for {target.name}, which its target_parameters names")
        return merged

    def _merged(self, target: Target, down: TensorSource, up: TensorSource) -> TensorSource:
        if len(target.shape) not in (2, 3):
            raise refusal(self._name, f"LoRA on {target.name}", "that is neither a matrix nor a stack of them")
        rank, base = down.length // target.experts, self._base.sources[target.name]
        if not rank or (down.shape, up.shape) != target.peft_shapes(rank):
            raise wrong_base(self._name, f"has another shape for {target.name} than PEFT gives it on {self._base.name}")
        left, right = target.as_we_have_them(down, up)
        scale = self._settings.scale(target.name, rank)
        if len(target.shape) == 2:
            return PlusProduct(base, *_read_factors(left, right, scale))
        if self._latest is None:
            return Stacked(list(map(PlusProduct, experts_of(base), *_read_factors(left, right, scale))))
        factors, pair = partial(self._latest, left, right, scale), (left, right)
        return Stacked([_PlusReadProduct(each, factors, at, pair) for at, each in enumerate(experts_of(base))])

    def of_single_experts(self, stored: dict[str, TensorSource]) -> dict[str, TensorSource]:
        """For adapters that were trained while each expert's matrices were linear layers."""
        matches = {f"{m['layer']}.weight": m for m in map(_OF_ONE_EXPERT.fullmatch, stored) if m}
        found = defaultdict[str, defaultdict[int, list[_Factors]]](lambda: defaultdict(list))
        for conversion in compat.translate_keys(self._model, matches)[1] if matches else ():
            stack = self._base.sources.get(conversion.name)
            if stack is None or any(kind not in ("stack", "concatenate") for kind, _ in conversion.steps()):
                continue
            parts = conversion.keys_by_pattern()
            for part, key in ((part, key) for part, keys in enumerate(parts) for key in keys):
                layer, expert = matches[key]["layer"], int(matches[key]["expert"])
                if self._settings.adapts(layer) and f"{layer}.lora_B.weight" in stored:
                    found[conversion.name][expert].append(self._of_part(stored, layer, stack, expert, part, len(parts)))
        return {name: _with_parts(self._base.sources[name], parts) for name, parts in found.items()}

    def _of_part(
        self, stored: dict[str, TensorSource], layer: str, stack: TensorSource, expert: int, part: int, parts: int
    ) -> _Factors:
        """The factors of one of an expert's equal parts, with zeros for the rows of the others."""
        down, up = (stored.pop(f"{layer}.lora_{half}.weight").read(torch.float32) for half in "AB")
        rows = stack.shape[1] // parts
        if expert >= stack.length or (up.shape, down.shape[1:]) != ((rows, len(down)), stack.shape[2:]):
            raise wrong_base(self._name, f"has another shape for {layer} than {self._base.name}")
        left = torch.zeros(stack.shape[1], len(down))
        left[part * rows : (part + 1) * rows] = up * self._settings.scale(layer, len(down))
        return left, down


def _with_parts(stack: TensorSource, parts: dict[int, list[_Factors]]) -> Stacked:
    experts = experts_of(stack)
    for index, factors in parts.items():
        lefts, rights = zip(*factors, strict=True)
        experts[index] = PlusProduct(experts[index], torch.cat(lefts, 1), torch.cat(rights))
    return Stacked(experts)
