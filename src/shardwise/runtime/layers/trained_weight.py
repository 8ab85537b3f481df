"""Trains a lazy weight. Backward adds its gradient to a store, and `.grad` stays empty."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights.sources import Move, TensorSource


class StoredGradient(Protocol):
    def add_outer_product(self, left: Tensor, right: Tensor, factor: float) -> None:
        """Adds `factor * left.T @ right`, for matrices with a row for each token."""

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        """Adds each of `rows` to the row that its id names."""

    def add(self, whole: Tensor) -> None: ...

    def expert(self, index: int) -> "StoredGradient":
        """Returns one expert's gradient."""


class TrainedWeight(LazyWeight):
    """Linear layers, the loss and embeddings add to `gradient` a tile at a time.

    Any other operation gets a whole gradient from autograd, which is added to the store and dropped at once.
    """

    gradient: StoredGradient

    def _expert(self, index: int, source: TensorSource) -> LazyWeight:
        return trained_weight(source, self.gradient.expert(index), self.device, self._move)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            if function is functional.embedding and torch.is_grad_enabled():
                return _embedding(*args, **kwargs or {})
            return function(*args, **kwargs or {})


def trained_weight(
    source: TensorSource, gradient: StoredGradient, device: str | torch.device, move: Move | None = None
) -> TrainedWeight:
    weight = TrainedWeight(source, torch.float32, device, move)
    weight.gradient = gradient
    weight.requires_grad_().register_post_accumulate_grad_hook(_move_to_store)
    return weight


def _move_to_store(weight: Any) -> None:
    whole, weight.grad = weight.grad, None
    if whole is not None:
        weight.gradient.add(whole.to_dense())


def _embedding(ids: Tensor, weight: TrainedWeight, padding_idx: int | None = None, **options: Any) -> Tensor:
    """torch's own backward would make a gradient as large as the whole embedding."""
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq") or not weight.requires_grad:
        return functional.embedding(ids, weight, padding_idx, **options)

    def backward(grad: Tensor) -> list[None]:
        rows = ids.cpu().flatten()
        if padding_idx is not None:  # the padding token's row is never trained, and no row has this id
            rows = rows.masked_fill(rows == padding_idx % weight.source.length, -1)
        weight.gradient.add_rows(rows, grad.reshape(len(rows), grad.shape[-1]))
        return [None]

    return with_backward(lambda weight: torch.embedding(weight, ids).detach(), backward, weight)
