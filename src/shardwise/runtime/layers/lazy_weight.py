"""A frozen weight whose values are stored elsewhere: on disk, on the host, or in a narrower dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardwise.machine.capabilities import sent
from shardwise.weights.sources import Move, TensorSource

aten = torch.ops.aten

_drafting = ContextVar("drafting", default=False)


@contextmanager
def drafting() -> Iterator[None]:
    """Products use the weights' drafts."""
    token = _drafting.set(True)
    try:
        yield
    finally:
        _drafting.reset(token)


class LazyWeight(Tensor):
    """It has the shape, dtype and device that the model expects, and holds no memory.

    Our linear layers ask its source for tiles, and an embedding for the rows that it needs. Any other
    operation gets a temporary copy of the whole, so no architecture computes with a placeholder.
    """

    locks: Sequence[object] = ()
    """They keep its pages on the host locked."""
    source: TensorSource
    move: Move
    """Copies a tile to this weight's device."""
    upcoming: Sequence[TensorSource] = ()
    """The sources to prefetch from disk when this weight is used."""
    draft: TensorSource | None = None
    """A small, inexact copy on the device of a weight that is streamed, as [out, in]."""
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: TensorSource, dtype: torch.dtype, device: str | torch.device) -> Self:
        weight: Self = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=torch.device(device))
        weight.source, weight.move = source, partial(Tensor.to, device=weight.device)
        return weight

    @property
    def draft_in_use(self) -> TensorSource | None:
        return self.draft if _drafting.get() else None

    def expert(self, index: int, source: TensorSource) -> "LazyWeight":
        """One matrix of this stack, whose numbers are in `source`."""
        return LazyWeight(source, self.dtype, self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        weight = args[0]
        if operation is aten.detach.default:
            detached = cls(weight.source, weight.dtype, weight.device)
            detached.move = weight.move
            return detached
        if operation is aten.embedding.default:
            wanted, order = args[1].cpu().unique(return_inverse=True)
            rows = sent(weight.source.gather(wanted.tolist()), weight.device).to(weight.dtype)
            return torch.embedding(rows, sent(order, weight.device))
        if operation is aten.select.int and args[1] == 0:  # selects one expert from a stacked weight
            return weight.source.gather([args[2] % len(weight)])[0].to(weight.device, weight.dtype)
        if isinstance(weight, cls) and operation._schema.is_mutable:
            values = weight.source.read(weight.dtype)
            if operation is aten.clamp_.default and values.equal(values.clamp(*args[1:], **(kwargs or {}))):
                return weight  # Gemma 3n keeps some weights within a range as it trains
            raise RuntimeError(f"{operation} would change a weight that is only read")
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.source.read(lazy.dtype, lazy.device), (args, kwargs))
        return operation(*args, **(kwargs or {}))
