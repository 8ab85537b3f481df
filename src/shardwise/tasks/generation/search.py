"""What all searches share. A search serves one prompt, so that no prompt can affect another."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.machine.capabilities import is_out_of_memory
from shardwise.tasks.generation.processors import OwnProcessors
from shardwise.tasks.generation.settings import Request

TopLogprobs = list[dict[str, Any]]
"""Lists the likeliest tokens at one place, best first, each as its `token_id` and its `logprob`."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    score: float
    stopped: bool = False
    """By an end token or a stop string, rather than by the limit on its length."""
    logprobs: tuple[float, ...] = ()
    """The model's own, for each token."""
    tops: tuple[TopLogprobs, ...] = ()


class Candidate(NamedTuple):
    """A token that may extend a row."""

    token: int
    logprob: float
    """The model's own."""
    score: float
    """What a beam adds to its score: the log-probability after the processors."""
    key: float
    """Sampled beams are drawn in the order of this: the score with its noise."""
    top: TopLogprobs | None = None


class Search(ABC):
    def __init__(self, request: Request, reaches_stop: Callable[[Sequence[int]], bool]) -> None:
        self.request, self.settings, self._config = request, request.settings, request.settings.config
        self.rows = [Hypothesis((), 0.0)] if request.new_tokens else []
        """The hypotheses still being extended, one for each row of the decoding."""
        self.parents: list[int] = []
        """Says which row of the step before each of them extends."""
        self.draws = {0: 0}
        """For each row of the noise that the next step uses, the row of the search that it extends."""
        self.error: Exception | None = None
        self.fewest_tokens = self.settings.fewest_tokens(request)
        self.processors = OwnProcessors(request)
        self._reaches_stop = reaches_stop
        self._noises = deque[Tensor]()

    @property
    def length(self) -> int:
        """The new tokens of each row so far."""
        return len(self.rows[0].tokens) if self.rows else 0

    def advance(self, candidates: Sequence[Sequence[Candidate]]) -> None:
        """Extends the rows, given the candidates of each draw."""
        self.processors.forget_before(self.length)
        if self._noises:
            self._noises.popleft()
        self.parents = self._extend(candidates)

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An error inside this block ends only this search, unless it is for want of an accelerator's memory."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.error = error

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
            noise = torch.empty(self.settings.rows, vocabulary)
            if self.settings.samples_as_torch:
                self._noises.append(noise.exponential_(generator=self._generator))
            else:
                self._noises.append(noise.uniform_(generator=self._generator).log_().neg_())
        return self._noises[ahead]

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.request.seed)

    def _child(self, parent: Hypothesis, candidate: Candidate, score: float) -> Hypothesis:
        tokens = (*parent.tokens, candidate.token)
        stopped = candidate.token in self.settings.end_tokens or self._reaches_stop(tokens)
        tops = (*parent.tops, candidate.top) if candidate.top else ()
        return Hypothesis(tokens, score, stopped, (*parent.logprobs, candidate.logprob), tops)

    def has_ended(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.stopped or len(hypothesis.tokens) == self.request.new_tokens

    def was_cut(self, found: Hypothesis) -> bool:
        """A model such as BART is forced to write its end token at the limit."""
        is_forced = self._config.forced_eos_token_id is not None
        return not found.stopped or (is_forced and len(found.tokens) == self.request.new_tokens)
