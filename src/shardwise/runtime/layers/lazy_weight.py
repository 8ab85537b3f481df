"""Stands in for a weight that is on disk, on the host, quantised or in a narrower dtype."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.formats.bitsandbytes.source import Quantising, Scheme
from shardwise.kernels.gpu.products import described
from shardwise.kernels.linear import reads_in_place, rough_linear
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.kernels.replay.cuda_graph import host_turn
from shardwise.machine.capabilities import sent
from shardwise.machine.process import setting
from shardwise.weights.experts import experts_of
from shardwise.weights.sources import MemoryTensor, Move, TensorSource

aten = torch.ops.aten

_drafting = ContextVar("drafting", default=False)


def drafting() -> AbstractContextManager[None]:
    """Inside this block, a weight that has a draft multiplies by that."""
    return setting(_drafting, True)


class LazyWeight(Tensor):
    """It has the shape, dtype and device that the model expects, and holds no memory.

    Our linear layers call `matmul`, and an embedding reads only the rows that it needs. Any other
    operation gets a temporary copy of the whole, so no architecture computes with a placeholder.
    """

    source: TensorSource
    _move: Move
    """Copies a tile to this weight's device."""
    _upcoming: Sequence[TensorSource] = ()
    draft: TensorSource | None = None
    """A self draft keeps this NF4 copy on the device, as [out, in]."""
    _experts: Sequence["LazyWeight"] = ()
    cached: Callable[[], TensorSource] | None = None
    """Waits for an expert's copy, while a cache has one. Backward holds the weight, so a copy is freed at once."""
    host_rows = 0
    """The host multiplies by it where it lies, for up to this many rows. For more, it is copied to its device."""
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, source: TensorSource, dtype: torch.dtype, device: str | torch.device, move: Move | None = None
    ) -> Self:
        weight: Self = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=torch.device(device))
        weight.source, weight._move = source, move or partial(Tensor.to, device=weight.device)
        return weight

    def project(self, x: Tensor, bias: Tensor | None, inputs_first: bool) -> Tensor:
        """Multiplies x by this weight, which is [in, out] if `inputs_first`. Autograd does not track it."""
        if self.draft is not None and _drafting.get():
            if (whole := self.draft.operand) is not None and reads_in_place(x, whole):
                return rough_linear(x, whole, bias)
            return self.draft.matmul(x, bias, False, self._move)
        if self._upcoming:
            untraced(self._read_ahead)
        if not self.host_rows or self.cached:
            return self.in_hand.matmul(x, bias, inputs_first, self._move)
        y = host_turn(self._from_host, x, inputs_first)
        return y if bias is None else y + bias.to(x.dtype)

    def _from_host(self, x: Tensor, inputs_first: bool) -> Tensor:
        if x.numel() > self.host_rows * x.shape[-1]:
            return self.source.matmul(x, None, inputs_first, self._move)
        return sent(self.source.matmul(x.cpu().float(), None, inputs_first, Tensor.cpu).to(x.dtype), x.device)

    @property
    def in_hand(self) -> TensorSource:
        return self.cached() if self.cached else self.source

    def held(self, device: str, *, inputs_first: bool) -> TensorSource:
        """Copies an expert's matrix to a device's memory. One that is not packed becomes [out, in], and no wider."""
        if self.source.packed_bytes:
            return self.in_hand.held(device)
        matrix = self.in_hand.transposed() if inputs_first else self.in_hand
        copy = MemoryTensor(matrix.read(min(self.dtype, matrix.dtype, key=lambda dtype: dtype.itemsize), device))
        return copy.transposed() if inputs_first else copy

    @property
    def held_bytes(self) -> int:
        return self.source.packed_bytes or min(self.nbytes, self.source.nbytes)

    def stream(self, upcoming: Sequence[TensorSource], move: Move | None, host_rows: int) -> None:
        """From here on each product prefetches `upcoming` from disk, and copies tiles with `move` if that is given."""
        self._upcoming, self._move, self.host_rows = upcoming, move or self._move, host_rows
        for expert in self._experts:
            expert.stream((), move, host_rows)

    def _read_ahead(self) -> None:
        for source in self._upcoming:
            source.read_ahead()

    def make_draft(self, *, inputs_first: bool) -> None:
        self._read_ahead()
        matrix = self.source.transposed() if inputs_first else self.source
        self.draft = Quantising(matrix, Scheme("nf4")).held(str(self.device))

    @property
    def experts(self) -> Sequence["LazyWeight"]:
        if not self._experts:
            self._experts = [self._expert(*each) for each in enumerate(experts_of(self.source))]
        return self._experts

    def _expert(self, index: int, source: TensorSource) -> "LazyWeight":
        return LazyWeight(source, self.dtype, self.device, self._move)

    def _gathered(self, ids: Tensor) -> Tensor:
        wanted, order = ids.cpu().unique(return_inverse=True)
        rows = sent(self.source.gather(wanted.tolist()), self.device).to(self.dtype)
        return torch.embedding(rows, sent(order, self.device))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        weight = args[0]
        if operation is aten.detach.default:
            return cls(weight.source, weight.dtype, weight.device, weight._move)
        if operation is aten.embedding.default:
            if matrix := described(weight.source.operand):
                return matrix.dequantised(weight.dtype, sent(args[1], weight.device))
            return host_turn(weight._gathered, args[1])
        if operation is aten.select.int and args[1] == 0:  # selects one expert from a stacked weight
            return weight.source.gather([args[2] % len(weight)])[0].to(weight.device, weight.dtype)
        if isinstance(weight, cls) and operation._schema.is_mutable:
            values = weight.source.read(weight.dtype)
            if operation is aten.clamp_.default and values.equal(values.clamp(*args[1:], **(kwargs or {}))):
                return weight  # Gemma 3n keeps some weights within a range as it trains
            raise RuntimeError(f"{operation} would change a weight that is only read")
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.source.read(lazy.dtype, lazy.device), (args, kwargs))
        return operation(*args, **(kwargs or {}))
