"""The logits processors that depend on one prompt's history: penalties, forced and banned tokens, and a schema."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.machine.capabilities import sent
from shardwise.tasks.generation.settings import Request


class OwnProcessors:
    """They are given a row's whole history each time, so a draft can ask about tokens that are never picked."""

    def __init__(self, request: Request) -> None:
        self._settings, self._request = request.settings, request
        self._by_device: dict[torch.device, tuple[Tensor, list[Any]]] = {}
        self._matchers = self._settings.schema.matchers() if self._settings.schema else None

    def apply(self, histories: Sequence[tuple[int, ...]], scores: Tensor, logits: Tensor) -> Tensor:
        """`histories` are the rows' new tokens, equally many in each. `scores` may be changed, and `logits` is not."""
        device = scores.device
        if device not in self._by_device:
            start = torch.tensor([self._request.start], device=device)
            self._by_device[device] = start, self._settings.processors(self._request, device).own
        start, processors = self._by_device[device]
        if processors:
            new = sent(torch.tensor(histories, dtype=torch.long), device)
            ids = torch.cat([start.expand(len(new), -1), new], 1)
            for processor in processors:
                scores = processor(ids, scores)
        if self._matchers is None:
            return scores
        banned = sent(self._matchers.banned(histories, scores.shape[1]), device)
        scores = scores.masked_fill(banned, -math.inf)
        # The schema prevails over a processor that bans every token which it allows.
        stuck = scores.amax(1, keepdim=True) == -math.inf
        return torch.where(stuck, logits.log_softmax(1).masked_fill_(banned, -math.inf), scores)

    def forget_before(self, length: int) -> None:
        if self._matchers is not None:
            self._matchers.forget_before(length)
