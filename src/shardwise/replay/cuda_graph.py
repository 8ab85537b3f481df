"""CUDA graphs, with which a decoding step costs one launch instead of many hundreds."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.replay.cpu_graph import Replay

logger = logging.getLogger(__name__)


class CudaGraphs:
    """Those of one model on one GPU. They share their memory, so a result holds until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._latest: Any = None
        """The last graph, which keeps their shared memory pool alive. A pool for each graph would stay reserved."""
        self._usable = True

    def record(self, work: Callable[[Tensor], Tensor], fixed: Tensor) -> tuple[Tensor, Replay | None]:
        """As `cpu_graph.record`."""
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
                return result, self._latest.replay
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
