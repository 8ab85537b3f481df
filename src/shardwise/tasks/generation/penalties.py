"""The logits processors that vLLM and OpenAI have, and transformers lacks."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Bias:
    def __init__(self, biases: Mapping[int, float], device: torch.device) -> None:
        self._tokens = torch.tensor(list(biases), device=device)
        self._values = torch.tensor(list(biases.values()), dtype=torch.float32, device=device)

    def __call__(self, _ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add_(1, self._tokens, self._values.expand(len(scores), -1))


class Penalties:
    """Unlike a repetition penalty, these count only the new tokens, which follow the first `start`."""

    def __init__(self, presence: float, frequency: float, start: int) -> None:
        self._presence, self._frequency, self._start = presence, frequency, start

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        new = ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(1, new, torch.ones_like(new, dtype=scores.dtype)).gather(1, new)
        return scores.scatter_(1, new, scores.gather(1, new) - self._frequency * counts - self._presence)
