"""A module's frozen experts: where they are held, and the kernels that compute them together."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.kernels.gpu.products import DeviceMatrix, gated, routed
from shardwise.kernels.library import takes, variant
from shardwise.kernels.linear import reads_in_place
from shardwise.kernels.mixture import StoredExpert, activation_like, mixture
from shardwise.machine.capabilities import capabilities
from shardwise.model.lora.layers import lora_of
from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.layers.expert_cache import ExpertCache
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.linear import autocast_input, multiply
from shardwise.weights.experts import experts_of, for_device, for_kernel
from shardwise.weights.sources import MemoryTensor

_SOME_ROWS = 64  # for each expert, on average; for more, torch is faster with some formats


class Experts:
    """A layout gives one to each module. It has a `cache` if the host streams the experts."""

    def __init__(self, module: Any, router: Tensor | None = None, cache: ExpertCache | None = None) -> None:
        names = compat.expert_stacks(module)
        self._stacks = stacks = [getattr(module, name) for name in names]
        self._inputs_first = inputs_first = any(names.values())
        sources = [each.source if isinstance(each, LazyWeight) else MemoryTensor(each) for each in stacks]
        self.cache, self.router, self.is_resident = cache, router, cache is None
        self.numbers = cache.add(stacks, inputs_first) if cache else range(len(stacks[0]))
        self.following: Experts | None = None
        """Those of the next block, whose router guesses what to read ahead."""
        self._biases = [getattr(module, f"{name}_bias", None) for name in names]
        is_usual = compat.has_usual_experts(module) and not any(each.requires_grad for each in module.parameters())
        is_usual &= not any(lora_of(module, name) for name in names)
        is_simple = is_usual and variant() and not any(each.state_dict() for each in module.children())
        self._activation = activation_like(partial(compat.expert_activation, module)) if is_simple else None
        is_grouped = is_usual and capabilities(stacks[0].device).packed_products
        self._on_device = [matrix for each in sources if is_grouped and (matrix := for_device(each, inputs_first))]
        self._most_rows, self._is_readable = 0.0, True
        """The second turns False once an expert is met whose format the kernel cannot read."""
        if self._activation is None or not takes(stacks[0]):
            return
        down = sources[-1].expert(0)
        _, tile = next((down.transposed() if inputs_first else down).operands(Tensor.cpu))
        self._most_rows = math.inf if reads_in_place(torch.empty(_SOME_ROWS + 1, 1), tile) else _SOME_ROWS
        if cache is None:
            stored = [for_kernel(each, inputs_first) for each in zip(*map(experts_of, sources), strict=True)]
            self._resident = self._table(dict(enumerate(stored)))

    def __call__(self, module: Any, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor | None:
        """Returns None if the kernel does not suit these experts or these tokens."""
        if len(self._on_device) == 2 and len(x):
            return self._grouped(module, x, chosen, gates).to(x.dtype)
        if not self._most_rows or torch.is_autocast_enabled("cpu") or not takes(x):
            return None
        if chosen.numel() > self._most_rows * len(self.numbers) or (self.cache and not self.cache.serves_kernel):
            return None
        compute, gates = partial(self._compute, self._biases, chosen.long()), gates.float()
        # Backward's inputs are saved first, because a block that is recomputed stops at the last that it saves.
        y = with_backward(lambda x, _: x.new_empty(x.shape), partial(_gradients, compute), x, gates, saves=True)
        if self._is_readable:
            with torch.no_grad():
                compute(x, gates, None, y)
        return y if self._is_readable else None

    def note(self, rows: Mapping[int, int], tokens: int) -> None:
        """Counts the rows that these tokens gave some experts, which are about to be used one at a time."""
        if self.cache:
            self.cache.choose(self.numbers, [*rows], [*rows.values()], tokens)

    def _grouped(self, module: Any, x: Tensor, chosen: Tensor, gates: Tensor, absent: Tensor | None = None) -> Tensor:
        """Takes two products, the activation and the sum on a GPU, where the choices stay. The `absent` add nothing."""
        routing = routed(chosen, len(self.numbers))

        def layer(rows: Tensor, stack: DeviceMatrix, bias: Tensor | None) -> Tensor:
            back, shape = replace(stack, transposed=not stack.transposed), (len(rows), -1, rows.shape[1])
            return with_backward(
                lambda rows: stack.product(rows, bias if bias is None else bias[:], *routing),  # This reads a lazy one.
                lambda grad: [back.product(grad, None, *routing).view(shape).sum(1)],
                rows,
            )

        first, down = zip(self._on_device, self._biases, strict=True)
        rows = layer(autocast_input(x), *first)
        if self._activation is not None and module.has_gate and not rows.requires_grad:
            rows = gated(rows, *self._activation.tolist())
        else:
            rows = compat.expert_activation(module, rows).to(rows.dtype)
        rows = layer(rows, *down).view(*chosen.shape, -1)
        rows = rows if absent is None else rows.masked_fill(absent[chosen, None], 0)
        return torch.bmm(gates[:, None].to(rows.dtype), rows)[:, 0]

    def _compute(self, biases: Any, chosen: Tensor, x: Tensor, gates: Tensor, grad: Tensor | None, y: Tensor) -> Tensor:
        tables = self._arriving(self.cache, x, chosen, guess=grad is None) if self.cache else [self._resident]
        biases = [each if each is None else torch.embedding(each, chosen).float() for each in biases]
        inner = self._stacks[-1].shape[1 if self._inputs_first else 2]
        return mixture(tables, inner, (x, chosen, gates, *biases, self._activation, grad), y)

    def _arriving(self, cache: ExpertCache, x: Tensor, chosen: Tensor, *, guess: bool) -> Iterator[Any]:
        rows, guessed = Counter(chosen.flatten().tolist()), []
        wanted = cache.choose(self.numbers, [*rows], [*rows.values()], len(x))
        following = self.following if guess and cache.is_direct else None
        if following and following.router is not None and cache.credit[following.numbers] >= 0:
            # This block's state is much like the next one's. Each token's likeliest expert is read first.
            best = multiply(x, following.router, None, inputs_first=False).topk(chosen.shape[1]).indices
            guessed = [following.numbers[each] for each in dict.fromkeys(best.T.flatten().tolist())]
        for arrived in cache.arrivals(wanted, guessed):
            yield self._table({number - self.numbers.start: each for number, each in arrived.items()})

    def _table(self, stored: Mapping[int, StoredExpert | None], table: Any = None) -> Any:
        """Enters these experts in a table for the kernel, or in a new one."""
        table = table or (StoredExpert * len(self.numbers))()
        self._is_readable &= None not in stored.values()
        for index, expert in stored.items():
            table[index] = expert or StoredExpert()
        return table


def _gradients(compute: Callable[..., Tensor], grad: Tensor, x: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    of_tokens = grad.new_empty(grad.shape)
    return of_tokens, compute(x, gates, grad, of_tokens)
