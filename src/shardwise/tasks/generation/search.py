"""Greedy search, sampling and beam search. A search serves one prompt, so that no prompt can affect another."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.machine.capabilities import is_out_of_memory
from shardwise.tasks.generation.processors import Processors
from shardwise.tasks.generation.schema import Matchers
from shardwise.tasks.generation.settings import Request

TopLogprobs = list[dict[str, Any]]
"""Lists the likeliest tokens at one place, best first, each as its `token_id` and its `logprob`."""


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]
    score: float
    stopped: bool = False
    """Says whether an end token or a stop string ended it, rather than the limit on its length."""
    logprobs: tuple[float, ...] = ()
    """Holds the model's own log-probability of each token."""
    tops: tuple[TopLogprobs, ...] = ()


class Candidate(NamedTuple):
    """Holds a token that may extend a row."""

    token: int
    logprob: float
    """This is the model's own log-probability."""
    score: float
    """A beam adds this to its score. It is the log-probability after the processors."""
    key: float
    """Sampled beams are drawn in the order of this: the score with its noise."""
    top: TopLogprobs | None = None


class Search:
    """Searches greedily or samples. Each row takes one token in each step, and rows do not compete."""

    def __init__(self, request: Request, reaches_stop: Callable[[Sequence[int]], bool]) -> None:
        self.request, self.settings, self._config = request, request.settings, request.settings.config
        self.rows = [Hypothesis((), 0.0)] if request.new_tokens else []
        """These are still being extended, and there is one for each row of the decoding."""
        self.parents: list[int] = []
        """Says which row of the step before each of them extends."""
        self.draws = dict.fromkeys(range(self.settings.rows), 0)
        """Maps each row of the next step's noise to the row that it extends. At first, all extend the prompt."""
        self._latest = dict.fromkeys(self.draws, Hypothesis((), 0.0))
        self.error: Exception | None = None
        given = self._config.min_new_tokens
        self.fewest_tokens: int = self._config.min_length - len(request.start) if given is None else given
        self._matchers = Matchers(self.settings.schema) if self.settings.schema else None
        self.processors = cache(partial(Processors, request, self._matchers))
        """It takes the device of the logits, which a new plan can change."""
        self._reaches_stop = reaches_stop
        self._generator, self._noises = torch.Generator().manual_seed(request.seed), deque[Tensor]()

    @property
    def length(self) -> int:
        """Counts the new tokens of each row so far."""
        return len(self.rows[0].tokens) if self.rows else 0

    def advance(self, candidates: Sequence[Sequence[Candidate]]) -> None:
        """Extends the rows, given the candidates of each draw."""
        if self._matchers:
            self._matchers.forget_before(self.length)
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

    def _extend(self, candidates: Sequence[Sequence[Candidate]]) -> list[int]:
        going = {}
        for (sample, row), (picked,) in zip(self.draws.items(), candidates, strict=True):
            parent = self.rows[row]
            self._latest[sample] = self._child(parent, picked, parent.score + picked.logprob)
            if not self.has_ended(self._latest[sample]):
                going[sample] = row
        self.rows = [self._latest[sample] for sample in going]
        self.draws = {sample: row for row, sample in enumerate(going)}
        return list(going.values())

    def results(self) -> list[Hypothesis]:
        return list(self._latest.values())

    def noise(self, vocabulary: int, ahead: int = 0) -> Tensor:
        """Returns exponential noise for this step or a later one, as [rows, vocabulary] on the host.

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


class BeamSearch(Search):
    """Follows transformers' rules for scoring a beam and for stopping early."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.draws, self._finished = {0: 0}, list[Hypothesis]()

    def _extend(self, candidates: Sequence[Sequence[Candidate]]) -> list[int]:
        width = self._config.num_beams
        going: list[tuple[int, Hypothesis]] = []
        for rank, (parent, candidate, score) in enumerate(self._best(candidates)):
            child = self._child(self.rows[parent], candidate, score)
            if not self.has_ended(child):
                going.append((parent, child))
            elif rank < width:
                self._finished.append(replace(child, score=self._normalised(score, len(child.tokens))))
            if len(going) == width:
                break
        self._finished = sorted(self._finished, key=lambda each: -each.score)[:width]
        if going and self._is_settled(going[0][1]):
            going = []
        self.rows = [child for _, child in going]
        self.draws = {row: row for row in range(len(going))}
        return [parent for parent, _ in going]

    def _best(self, candidates: Sequence[Sequence[Candidate]]) -> list[tuple[int, Candidate, float]]:
        """Returns the parent, candidate and new score of those that lead over all rows, best first."""
        finite = [(row, each) for row, own in enumerate(candidates) for each in own if each.score > -math.inf]
        drawn = sorted(finite, key=lambda pair: -self.rows[pair[0]].score - pair[1].key)[: self.settings.candidates]
        # transformers sums a beam's score in float32.
        scored = [(row, each, float(np.float32(self.rows[row].score + each.score))) for row, each in drawn]
        return sorted(scored, key=lambda each: -each[2])

    def _normalised(self, score: float, length: int) -> float:
        return float(score / length**self._config.length_penalty)

    def _is_settled(self, best: Hypothesis) -> bool:
        config = self._config
        if len(self._finished) < config.num_beams:
            return False
        exhaustive = config.early_stopping == "never" and config.length_penalty > 0
        hope = self._normalised(best.score, self.request.new_tokens if exhaustive else len(best.tokens))
        return config.early_stopping is True or hope <= self._finished[-1].score

    def results(self) -> list[Hypothesis]:
        return self._finished[: self._config.num_return_sequences]
