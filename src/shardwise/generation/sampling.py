"""Greedy search and sampling: each row takes one token in each step, and rows do not compete."""

from typing import Any

from torch import Tensor

from shardwise.generation.search import Hypothesis, Search


class Sampling(Search):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._samples = dict.fromkeys(range(self._settings.rows), 0)
        """The row that each unfinished sample continues. At first, all continue the prompt."""
        self.latest = dict.fromkeys(self._samples, self.rows[0])

    def _extend(self, logits: Tensor, totals: Tensor) -> list[int]:
        scores = self._processed(logits.clone() if self._processors else logits)
        if self._config.do_sample:
            noise = self._noise(self._settings.rows, scores.shape[1])
            scores = scores.softmax(1)[list(self._samples.values())] / noise[list(self._samples)]
        tokens = scores.numpy().argmax(1).tolist()
        going, numbers, normalisers = {}, logits.numpy(), totals.numpy()
        for (sample, parent), token in zip(self._samples.items(), tokens, strict=True):
            logprob = float(numbers[parent, token] - normalisers[parent])
            self.latest[sample] = self._child(parent, token, self.rows[parent].score + logprob)
            if not self._has_ended(self.latest[sample]):
                going[sample] = parent
        self.rows = [self.latest[sample] for sample in going]
        self._samples = {sample: row for row, sample in enumerate(going)}
        return list(going.values())

    def results(self) -> list[Hypothesis]:
        return list(self.latest.values())
