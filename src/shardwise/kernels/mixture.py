"""Computes a block's chosen experts, with their activation, gates and sum, in one call of a C kernel."""

import ctypes
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shardwise.kernels.library import launch
from shardwise.kernels.matrix import Matrix, Stored, is_readable, is_transposed


class StoredExpert(ctypes.Structure):
    """`struct expert` of mixture.c. It keeps its matrices alive."""

    _fields_ = (("matrices", ctypes.POINTER(Stored) * 3), ("order", ctypes.c_void_p), ("first_rows", ctypes.c_int64))


def stored_expert(matrices: Sequence[Matrix | None], order: Tensor | None) -> StoredExpert | None:
    """Takes the down projection, then the first one in one piece or two. Returns None if one is unreadable."""
    readable = [each for each in matrices if each is not None and is_readable(each) and not is_transposed(each)]
    if len(readable) != len(matrices) or len(matrices) > 3:
        return None
    pointers = tuple(ctypes.pointer(Stored(each)) for each in readable)
    return StoredExpert(pointers, None if order is None else order.data_ptr(), readable[1].shape[0])


def activation_like(own: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Returns the settings with which the kernel's activation gives the same numbers as a model's `own`, if any."""
    row = torch.linspace(-12, 12, 256).sinh()[torch.arange(256) * 75 % 256]
    expected, settings = own(row[None].clone()).contiguous(), torch.zeros(5)
    launch("find_activation", row, expected, settings, len(row), expected.numel())
    return settings if settings.any() else None


def mixture(
    tables: Iterable[ctypes.Array[StoredExpert]], x: Tensor, chosen: Tensor, *settings: Tensor | None, inner: int
) -> Tensor:
    """Each table has a row for every expert, and is filled for those that one call computes.

    The `settings` are float32: the gates and the two biases for each of `chosen`, and the activation's.
    """
    sums, y = x.new_empty(x.shape, dtype=torch.float64), x.new_empty(x.shape)
    sizes = *chosen.shape, x.shape[1], inner, torch.get_num_threads()
    inputs = [each if each is None else each.contiguous() for each in (x, chosen.long(), *settings)]
    for at, table in enumerate(tables):
        launch("mixture", *inputs, table, sums, y, at == 0, len(table), *sizes)
    return y
