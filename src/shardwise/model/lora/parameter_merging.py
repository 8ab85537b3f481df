"""Merges an adapter's updates of stacked experts and other bare parameters, one expert at a time as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardwise import compat
from shardwise.compat import Model
from shardwise.model.lora.config import LoraSettings, refusal, wrong_base
from shardwise.model.lora.parameter_targets import Target, find_targets
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Stacked, experts_of
from shardwise.weights.sources import TensorSource

_Factors = tuple[Tensor, Tensor]

_OF_ONE_EXPERT = re.compile(r"(?P<layer>.+\.experts\.(?P<expert>\d+)\.\w+)\.lora_A\.weight")


class _PlusReadProduct(PlusProduct):
    """One expert, whose factors are asked for each time."""

    def __init__(self, base: TensorSource, factors: Callable[[], _Factors], expert: int, overhead: int) -> None:
        TensorSource.__init__(self, base.shape, torch.float32, base)
        self.base, self._factors, self._expert = base, factors, expert
        self.overhead += 2 * self.tile_bytes + overhead

    @property
    def left(self) -> Tensor:  # type: ignore[override]
        return self._factors()[0][self._expert]

    @property
    def right(self) -> Tensor:  # type: ignore[override]
        return self._factors()[1][self._expert]


def _read_factors(left: TensorSource, right: TensorSource, scale: float) -> _Factors:
    return left.read().mul_(scale), right.read()


class ParameterUpdates:
    """Each method takes its tensors out of `stored`, and gives merged sources by the model's own names."""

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
        factors, overhead = partial(self._latest, left, right, scale), 2 * (left.overhead + right.overhead)
        return Stacked([_PlusReadProduct(each, factors, at, overhead) for at, each in enumerate(experts_of(base))])

    def of_single_experts(self, stored: dict[str, TensorSource]) -> dict[str, TensorSource]:
        """For adapters that were trained while each expert's matrices were linear layers."""
        matches = {f"{m['layer']}.weight": m for m in map(_OF_ONE_EXPERT.fullmatch, stored) if m}
        found = defaultdict[str, defaultdict[int, list[_Factors]]](lambda: defaultdict(list))
        for conversion in compat.translate_keys(self._model, matches)[1] if matches else ():
            stack = self._base.sources.get(conversion.name)
            if stack is None or any(step.kind not in ("stack", "concatenate") for step in conversion.steps()):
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
