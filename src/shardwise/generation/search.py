"""What all searches share. A search serves one prompt, so that no prompt can affect another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.generation.settings import Request, Settings


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    score: float
    stopped: bool = False
    """By an end token or a stop string, rather than by the limit on its length."""


class Search(ABC):
    def __init__(
        self, request: Request, settings: Settings, seed: int, reaches_stop: Callable[[Sequence[int]], bool]
    ) -> None:
        self.request = request
        self.rows = [Hypothesis((), 0.0)]
        """The hypotheses still being extended, one for each row of the decoding."""
        self._settings, self._config = settings, settings.config
        self._processors = settings.processors(request)
        self._fewest_tokens = settings.fewest_tokens(request)
        self._generator = torch.Generator().manual_seed(seed)
        self._reaches_stop = reaches_stop
        self._history = torch.tensor([request.start])

    def advance(self, logits: Tensor, totals: Tensor) -> list[int]:
        """Extend the rows, given their logits and log-sum-exps. Returns the parent of each new row."""
        parents = self._extend(logits, totals)
        if self._processors and parents:
            tokens = torch.tensor([row.tokens[-1:] for row in self.rows])
            self._history = torch.cat([self._history[parents], tokens], 1)
        return parents

    @abstractmethod
    def _extend(self, logits: Tensor, totals: Tensor) -> list[int]: ...

    @abstractmethod
    def results(self) -> list[Hypothesis]: ...

    def _processed(self, scores: Tensor) -> Tensor:
        """After the minimum length and the logits processors, which may change `scores` in place."""
        if len(self.rows[0].tokens) < self._fewest_tokens:
            numbers = scores.numpy()
            for token in self._settings.end_tokens:
                numbers[:, token : token + 1] = -math.inf
        for processor in self._processors:
            scores = processor(self._history, scores)
        return scores

    def _child(self, parent: int, token: int, score: float) -> Hypothesis:
        tokens = (*self.rows[parent].tokens, token)
        return Hypothesis(tokens, score, token in self._settings.end_tokens or self._reaches_stop(tokens))

    def _has_ended(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.stopped or len(hypothesis.tokens) == self.request.new_tokens

    def _noise(self, rows: int, vocabulary: int) -> Tensor:
        """Exponential noise. The argmax of probabilities divided by it is a sample, as in torch.multinomial."""
        return torch.empty(rows, vocabulary).exponential_(generator=self._generator)
