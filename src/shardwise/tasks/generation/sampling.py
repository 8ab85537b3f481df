"""Greedy search and sampling: each row takes one token in each step, and rows do not compete."""

from collections.abc import Sequence
from typing import Any

from shardwise.tasks.generation.search import Candidate, Hypothesis, Search


class Sampling(Search):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.draws = dict.fromkeys(range(self.settings.rows), 0)
        """The row that each unfinished sample continues. At first, all continue the prompt."""
        self.latest = dict.fromkeys(self.draws, Hypothesis((), 0.0))

    def _extend(self, candidates: Sequence[Sequence[Candidate]]) -> list[int]:
        going = {}
        for (sample, row), (picked,) in zip(self.draws.items(), candidates, strict=True):
            parent = self.rows[row]
            self.latest[sample] = self._child(parent, picked, parent.score + picked.logprob)
            if not self.has_ended(self.latest[sample]):
                going[sample] = row
        self.rows = [self.latest[sample] for sample in going]
        self.draws = {sample: row for row, sample in enumerate(going)}
        return list(going.values())

    def results(self) -> list[Hypothesis]:
        return list(self.latest.values())
