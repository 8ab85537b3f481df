"""CUDA graphs, with which a decoding step costs one launch instead of many hundreds."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


class Graphs:
    """Those of one layout on one GPU. They never run at the same time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None
        """It keeps the pool in use. A pool for each graph would stay reserved after it."""
        self._usable = True

    def capture(self, work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
        """The graph and the tensor that it writes to. Nothing is computed until it is replayed."""
        if not self._usable:
            return None
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._latest and self._latest.pool(), capture_error_mode="thread_local")
                try:
                    output = work()
                finally:
                    graph.capture_end()
        except RuntimeError:  # the work needs the host, or memory has run out
            logger.debug("A decoding step cannot be captured.", exc_info=True)
            self._usable = False
            return None
        self._latest = graph
        return graph, output


class Repeated:
    """Work whose input has one shape. It is run once as it is, and from then on as a graph."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self._input: Tensor | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, work: Callable[[Tensor], Tensor], on_host: Tensor) -> Tensor:
        """The result holds until any of the layout's graphs runs again."""
        if self._input is None:
            self._input = on_host.to(self.graphs.device)
            return work(self._input)
        fixed = self._input.copy_(on_host)
        self._captured = self._captured or self.graphs.capture(lambda: work(fixed))
        if self._captured is None:
            return work(fixed)
        graph, output = self._captured
        graph.replay()
        return output
