"""CUDA graphs, with which a decoding step costs one launch instead of many hundreds."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.kernels.replay.cpu_graph import Replay, is_repeatable, tensors_in

logger = logging.getLogger(__name__)

aten = torch.ops.aten
_TOLERANCE = 0.01


class _HostWatch(TorchDispatchMode):
    """Notes an operation that a graph cannot hold: one that reads a device's numbers, or copies to or from the host."""

    operation: object = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against the compiler would import it

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        used, made = tensors_in([*args, *(kwargs or {}).values()]), tensors_in(result)
        # A number on the host is passed to a kernel by value, unless it is being copied.
        scalars_count = operation.overloadpacket in (aten._to_copy, aten.copy_)
        on_host = any(each.is_cpu and (each.ndim or scalars_count) for each in (*used, *made))
        on_device = not all(each.is_cpu for each in (*used, *made))
        if on_device and (on_host or operation.overloadpacket is aten.lift_fresh or not is_repeatable(operation, used)):
            self.operation = operation
        return result


class CudaGraphs:
    """Those of one model on one GPU. They share their memory, so a result holds until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._latest: Any = None
        """The last graph, which keeps their shared memory pool alive. A pool for each graph would stay reserved."""
        self._usable: bool | None = None
        """Unknown until a step has been watched."""

    def record(self, work: Callable[[Tensor], Tensor], fixed: Tensor) -> tuple[Tensor, Replay | None]:
        """As `cpu_graph.record`."""
        expected = None
        if self._usable is None:
            # A capture that fails leaves CUDA's random generator broken, so none is begun that would.
            with _HostWatch() as watch:  # type: ignore[no-untyped-call]
                result = work(fixed)
            self._usable = watch.operation is None
            if not self._usable:
                logger.warning("Decoding goes on without CUDA graphs, as the host takes part in %s.", watch.operation)
                return result, None
            expected = result
        if self._usable:
            try:
                result, self._latest = self._capture(work, fixed)
            except torch.OutOfMemoryError:
                logger.debug("There is no room to capture this decoding step.")
            except RuntimeError as error:
                logger.warning("Decoding goes on without CUDA graphs, which is slower: %s", str(error).split("\n")[0])
                self._usable = False
            else:
                self._latest.replay()  # capturing computes nothing
                if expected is None or (result - expected).norm() <= _TOLERANCE * expected.norm():
                    return result, self._latest.replay
                logger.warning("Decoding goes on without CUDA graphs, as one gave other numbers than the plain step.")
                self._usable = False
        return work(fixed), None

    def release(self) -> None:
        """Give the pool back. No graph may be replayed after this."""
        if self._latest is not None:
            self._latest = None
            self._module.empty_cache()

    def _capture(self, work: Callable[[Tensor], Tensor], fixed: Tensor) -> tuple[Tensor, Any]:
        graph = self._module.CUDAGraph()
        with self._module.stream(self._stream):
            graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            try:
                return work(fixed), graph
            finally:
                graph.capture_end()
