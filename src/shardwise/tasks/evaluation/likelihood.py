"""The likelihood of examples' targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from shardwise.runtime.examples import IGNORED, Example
from shardwise.runtime.runner import Runner


@dataclass(frozen=True)
class Score:
    logprob: float
    """This is the summed log-probability of the continuation's tokens."""
    is_greedy: bool
    """Says whether greedy decoding would produce it."""


def continuation_example(context: Sequence[int], target: Sequence[int], encoder_decoder: bool) -> Example:
    if encoder_decoder:
        return Example(context, target)
    return Example([*context, *target], [IGNORED] * len(context) + list(target))


def score_all(runner: Runner, examples: Sequence[Example]) -> Iterator[tuple[int, Score]]:
    """Yields each example's index and score as its batch finishes, which need not be in the order given."""
    counts = [example.targets(runner.structure.is_encoder_decoder) for example in examples]
    yield from ((index, Score(0.0, True)) for index, count in enumerate(counts) if not count)
    if not any(counts):
        yield from _score_some(runner, examples, [])  # a sharded model needs every rank to join each pass
    left = dict.fromkeys(index for index, count in enumerate(counts) if count)
    for index, score in runner.retrying(lambda: _score_some(runner, examples, list(left)) if left else ()):
        del left[index]
        yield index, score


def _score_some(runner: Runner, examples: Sequence[Example], wanted: list[int]) -> Iterator[tuple[int, Score]]:
    for group in runner.passes([examples[index] for index in wanted]):
        indices = [wanted[at] for at in group]
        batch = [examples[index] for index in indices]
        with torch.no_grad():
            scores = runner.score(batch)
        logprobs = scores.logprobs.tolist()
        if not all(map(math.isfinite, logprobs)):
            raise runner.non_finite(batch)
        yield from zip(indices, map(Score, logprobs, scores.greedy.tolist()), strict=True)
