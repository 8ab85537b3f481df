"""Kernels for GPUs, in Triton, which is imported when the first of them is launched."""

import math
from collections.abc import Sequence
from importlib import import_module

from torch import Tensor

from shardwise.machine.capabilities import current_device


def launch(name: str, grid: Sequence[float], first: Tensor, *others: object, **options: int) -> None:
    """Runs a kernel of `programs.py` on its first tensor's device. The grid is rounded up."""
    with current_device(first.device):
        getattr(import_module(f"{__name__}.programs"), name)[tuple(map(math.ceil, grid))](first, *others, **options)
