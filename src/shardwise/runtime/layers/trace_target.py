"""The planner traces a pass on meta tensors, and the trace must take the paths of the device that it stands for."""

from contextvars import ContextVar

from torch import Tensor

from shardwise.machine.capabilities import Capabilities, capabilities

traced_for = ContextVar("traced_for", default="cpu")
"""A type of device."""


def capabilities_for(tensor: Tensor) -> Capabilities:
    return capabilities(traced_for.get() if tensor.is_meta else tensor.device)
