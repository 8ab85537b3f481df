"""What all searches share. A search serves one prompt, so that no prompt can affect another."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.tasks.generation.processors import OwnProcessors
from shardwise.tasks.generation.requests import Job
from shardwise.tasks.generation.settings import Settings


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    score: float
    stopped: bool = False
    """By an end token or a stop string, rather than by the limit on its length."""
    logprobs: tuple[float, ...] = ()
    """The model's own, for each token."""


class Candidate(NamedTuple):
    """A token that may extend a row."""

    token: int
    logprob: float
    """The model's own."""
    score: float
    """What a beam adds to its score: the log-probability after the processors."""
    key: float
    """Sampled beams are drawn in the order of this: the score with its noise."""


class Search(ABC):
    def __init__(self, job: Job, settings: Settings, reaches_stop: Callable[[Sequence[int]], bool]) -> None:
        self.job, self.request = job, job.request
        self.rows = [Hypothesis((), 0.0)]
        """The hypotheses still being extended, one for each row of the decoding."""
        self.fewest_tokens = settings.fewest_tokens(job.request)
        self.processors = OwnProcessors(settings, job.request)
        self._settings, self._config = settings, settings.config
        self._reaches_stop = reaches_stop
        self._noises = deque[Tensor]()

    @property
    def length(self) -> int:
        """The new tokens of each row so far."""
        return len(self.rows[0].tokens)

    @property
    @abstractmethod
    def draws(self) -> dict[int, int]:
        """For each row of the noise that this step uses, the row of the search that it extends."""

    def advance(self, candidates: Sequence[Sequence[Candidate]]) -> list[int]:
        """Extend the rows, given the candidates of each draw. Returns the parent of each new row."""
        if self._noises:
            self._noises.popleft()
        return self._extend(candidates)

    @abstractmethod
    def _extend(self, candidates: Sequence[Sequence[Candidate]]) -> list[int]: ...

    @abstractmethod
    def results(self) -> list[Hypothesis]: ...

    def noise(self, vocabulary: int, ahead: int = 0) -> Tensor:
        """Exponential noise for this step or a later one, as [rows, vocabulary] on the host.

        The argmax of probabilities divided by it is a sample, as in torch.multinomial. It depends only on the seed and
        the step, so a draft may look at it first.
        """
        while len(self._noises) <= ahead:
            noise = torch.empty(self._settings.rows, vocabulary)
            if self._settings.samples_as_torch:
                self._noises.append(noise.exponential_(generator=self._generator))
            else:
                self._noises.append(noise.uniform_(generator=self._generator).log_().neg_())
        return self._noises[ahead]

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.job.seed)

    def _child(self, parent: Hypothesis, candidate: Candidate, score: float) -> Hypothesis:
        tokens = (*parent.tokens, candidate.token)
        stopped = candidate.token in self._settings.end_tokens or self._reaches_stop(tokens)
        return Hypothesis(tokens, score, stopped, (*parent.logprobs, candidate.logprob))

    def _has_ended(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.stopped or len(hypothesis.tokens) == self.request.new_tokens
