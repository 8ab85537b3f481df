"""Beam search, with transformers' rules for scoring a beam and for stopping early."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardwise.tasks.generation.search import Candidate, Hypothesis, Search


class BeamSearch(Search):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._finished: list[Hypothesis] = []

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
        """Parent, candidate and new score of those that lead over all rows, best first."""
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
