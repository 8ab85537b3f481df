"""Notices when a caller changes the tensors of a model that it built and handed over."""

from collections.abc import Iterable

from torch import Tensor

from shardwise.weights.sources import MemoryTensor, TensorSource


class BorrowedWeights:
    def __init__(self, sources: Iterable[TensorSource]) -> None:
        tensors = (each.tensor for each in dict.fromkeys(sources) if isinstance(each, MemoryTensor))
        self._tensors = [each for each in tensors if each.numel() and not each.is_meta]
        self._marks = list(map(_mark, self._tensors))

    def have_changed(self) -> bool:
        """Since this was last asked."""
        before, self._marks = self._marks, list(map(_mark, self._tensors))
        return before != self._marks


def _mark(tensor: Tensor) -> tuple[int, str]:
    """torch counts writes, except those through `.data`, which on the host the last number shows."""
    last = repr(tensor[(-1,) * tensor.ndim].item()) if tensor.is_cpu else ""
    return 0 if tensor.is_inference() else tensor._version, last
