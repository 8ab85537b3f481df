"""A module's frozen experts: where they are held, and the kernel that computes them together on the host."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.kernels.library import takes
from shardwise.kernels.linear import reads_in_place
from shardwise.kernels.mixture import StoredExpert, activation_like, mixture
from shardwise.model.lora.parameter_layer import lora_of
from shardwise.runtime.layers.expert_cache import ExpertCache
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.linear import multiply
from shardwise.weights.experts import experts_of, for_kernel
from shardwise.weights.sources import MemoryTensor

_SOME_ROWS = 64  # for each expert, on average; for more, torch is faster with some formats


class Experts:
    """A layout gives one to each module. It has a `cache` if the experts are streamed."""

    def __init__(self, module: Any, router: Tensor | None, cache: ExpertCache | None) -> None:
        names = compat.expert_stacks(module)
        stacks, inputs_first = [getattr(module, name) for name in names], any(names.values())
        sources = [each.source if isinstance(each, LazyWeight) else MemoryTensor(each) for each in stacks]
        self.cache, self.router = cache, router
        self.numbers = cache.add(stacks, inputs_first) if cache else range(len(stacks[0]))
        self.following: Experts | None = None
        """Those of the next block, whose router guesses what to read ahead."""
        self._inner = stacks[-1].shape[1 if inputs_first else 2]
        is_usual = compat.has_usual_experts(module) and not any(lora_of(module, name) for name in names)
        own = partial(compat.expert_activation, module)
        self._activation = activation_like(own) if is_usual and takes(stacks[0]) else None
        """It is None if the kernel cannot compute these experts."""
        if self._activation is None:
            return
        down = sources[-1].expert(0)
        _, tile = next((down.transposed() if inputs_first else down).operands(Tensor.cpu))
        self._most_rows = math.inf if reads_in_place(torch.empty(_SOME_ROWS + 1, 1), tile) else _SOME_ROWS
        if cache is None:
            stored = [for_kernel(each, inputs_first) for each in zip(*map(experts_of, sources), strict=True)]
            self._resident = self._table(dict(enumerate(stored)))

    def __call__(self, module: Any, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor | None:
        """Returns None if the kernel does not suit these experts or these tokens."""
        if self._activation is None or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not takes(x):
            return None
        if chosen.numel() > self._most_rows * len(self.numbers) or (self.cache and not self.cache.room):
            return None
        tables = self._arriving(self.cache, x, chosen) if self.cache else [self._resident]
        names = (f"{name}_bias" for name in compat.expert_stacks(module))
        biases = [torch.embedding(getattr(module, name), chosen).float() if module.has_bias else None for name in names]
        y = mixture(tables, x, chosen, gates.float(), *biases, self._activation, inner=self._inner)
        return None if self._activation is None else y

    def _arriving(self, cache: ExpertCache, x: Tensor, chosen: Tensor) -> Iterator[Any]:
        rows, guessed = Counter(chosen.flatten().tolist()), []
        wanted = cache.choose(self.numbers, [*rows], [*rows.values()], len(x))
        following = self.following if cache.is_direct else None
        if following and following.router is not None and cache.credit[following.numbers] >= 0:
            # This block's state is much like the next one's. Each token's likeliest expert is read first.
            best = multiply(x, following.router, None, inputs_first=False).topk(chosen.shape[1]).indices
            guessed = [following.numbers[each] for each in dict.fromkeys(best.T.flatten().tolist())]
        for arrived in cache.arrivals(wanted, guessed):
            yield self._table({number - self.numbers.start: each for number, each in arrived.items()})

    def _table(self, stored: dict[int, StoredExpert | None]) -> Any:
        table = (StoredExpert * len(self.numbers))()
        for index, expert in stored.items():
            if expert is None:
                self._activation = None
            else:
                table[index] = expert
        return table
