"""Keeps an open model equal to the transformers model that a caller built, and may go on changing."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.api.session import Session


class CurrentSession:
    """Opens a built model again once it has changed, so that no copy, cache, draft or recording of the old is used."""

    def __init__(self, model: Any, open_session: Callable[[], Session]) -> None:
        self._model, self._open = model, open_session
        self.latest = open_session()
        self._marks = _marks(model)

    def __call__(self) -> Session:
        if (marks := _marks(self._model)) != self._marks:
            self._marks = None  # in case the changed model is refused
            if not self.latest.shared.is_busy:  # an unfinished call goes on with the session that it began in
                self.latest.release()
            self.latest, self._marks = self._open(), marks
        return self.latest


def _marks(model: Any) -> list[object] | None:
    if not isinstance(model, nn.Module):
        return None
    settings = [repr(vars(each)) for each in (model.config, model.generation_config)]
    modules = [(type(each), len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
    return [*settings, *modules, *map(_checksum, chain(model.parameters(), model.buffers()))]


def _checksum(tensor: Tensor) -> tuple[object, ...]:
    """torch counts writes, but not those through `.data` or by fused optimizers, so every byte is read."""
    mark = tensor.shape, tensor.dtype, tensor.device, 0 if tensor.is_inference() else tensor._version
    if tensor.is_meta or not tensor.numel():
        return mark
    found = tensor.data.reshape(-1).view(torch.uint8)
    if tensor.ndim > 1 and len(found) % (8 * len(tensor)) == found.storage_offset() % 8 == 0:
        found = found.view(torch.int64).view(len(tensor), -1).sum(1)  # by row, as hashing takes several times longer
    return *mark, hash(found.cpu().numpy().tobytes())
