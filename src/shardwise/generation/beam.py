"""Beam search, with transformers' rules for scoring a beam and for stopping early."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise.generation.search import Hypothesis, Search

_BLOCK = 128


def top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`values.topk(count)` for a long vector. Only the `count` blocks with the highest maxima need searching."""
    blocks = len(values) // _BLOCK
    if blocks <= count:
        return values.topk(min(count, len(values)))
    best = values[: blocks * _BLOCK].view(blocks, _BLOCK).amax(1).topk(count).indices
    candidates = torch.cat(
        [
            (best[:, None] * _BLOCK + torch.arange(_BLOCK)).flatten(),
            torch.arange(blocks * _BLOCK, len(values)),
        ]
    )
    found, at = values[candidates].topk(count)
    return found, candidates[at]


class BeamSearch(Search):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._finished: list[Hypothesis] = []

    def _extend(self, logits: Tensor, totals: Tensor) -> list[int]:
        width = self._config.num_beams
        going: list[tuple[int, Hypothesis]] = []
        for rank, (parent, token, score) in enumerate(self._candidates(logits - totals[:, None])):
            child = self._child(parent, token, score)
            if not self._has_ended(child):
                going.append((parent, child))
            elif rank < width:
                self._finished.append(replace(child, score=self._normalised(score, len(child.tokens))))
            if len(going) == width:
                break
        self._finished = sorted(self._finished, key=lambda each: -each.score)[:width]
        if going and self._is_settled(going[0][1]):
            going = []
        self.rows = [child for _, child in going]
        return [parent for parent, _ in going]

    def _candidates(self, logprobs: Tensor) -> list[tuple[int, int, float]]:
        """Parent, token and score, best first: enough to fill the beams even if every end token is among them."""
        width, vocabulary = self._config.num_beams, logprobs.shape[1]
        count = max(2, 1 + len(self._settings.end_tokens)) * width
        scores = self._processed(logprobs).add_(torch.tensor([[row.score] for row in self.rows])).flatten()
        if self._config.do_sample:
            _, drawn = top(scores.softmax(0) / self._noise(width, vocabulary).flatten()[: len(scores)], count)
            best, order = scores[drawn].sort(descending=True)
            places = drawn[order]
        else:
            best, places = top(scores, count)
        pairs = zip(places.tolist(), best.tolist(), strict=True)
        return [(*divmod(place, vocabulary), score) for place, score in pairs if score > -math.inf]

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
