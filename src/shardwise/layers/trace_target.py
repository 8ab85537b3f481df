"""A trace runs on tensors without numbers, and must take the paths of the device that it stands for."""

from contextvars import ContextVar

from torch import Tensor

traced_for = ContextVar("traced_for", default="cpu")
"""A type of device."""


def is_for_host(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_meta and traced_for.get() == "cpu")
