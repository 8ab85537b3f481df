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
    tables: Iterable[ctypes.Array[StoredExpert]], inner: int, inputs: Sequence[Tensor | None], y: Tensor
) -> Tensor:
    """Writes the sums to y. Each table has a row for every expert, and is filled for those that one call computes.

    The `inputs` are the tokens, their experts and gates, two biases for each choice, the activation, and y's gradient.
    If that is not None, y takes the tokens' gradient, and the gates' gradient is returned.
    """
    x, chosen, *others = (each if each is None else each.contiguous() for each in inputs)
    assert chosen is not None
    outputs = y.new_empty(y.shape, dtype=torch.float64), y, y.new_empty(chosen.shape)
    sizes = *chosen.shape, y.shape[1], inner, torch.get_num_threads()
    for at, table in enumerate(tables):
        launch("mixture", x, chosen, *others, table, *outputs, at == 0, len(table), *sizes)
    return outputs[-1]
