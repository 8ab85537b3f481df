"""The likelihood of examples' targets."""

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
    token_ids: list[int] | None = None
    token_logprobs: list[float] | None = None


def continuation_example(context: Sequence[int], target: Sequence[int], encoder_decoder: bool) -> Example:
    if encoder_decoder:
        return Example(context, target)
    return Example([*context, *target], [IGNORED] * len(context) + list(target))


def score_all(runner: Runner, examples: Sequence[Example], by_token: bool = False) -> Iterator[tuple[int, Score]]:
    """Yields each example's index and score as its batch finishes, which need not be in the order given."""
    counts = [example.targets(runner.structure.is_encoder_decoder) for example in examples]
    empty = Score(0.0, True, [], []) if by_token else Score(0.0, True)
    yield from ((index, empty) for index, count in enumerate(counts) if not count)
    left = dict.fromkeys(index for index, count in enumerate(counts) if count)

    @torch.no_grad()
    def attempt(wanted: list[int]) -> Iterator[tuple[int, Score]]:
        for group in runner.passes([examples[index] for index in wanted]):
            indices = [wanted[at] for at in group]
            scores = runner.score(batch := [examples[index] for index in indices])
            if not scores.logprobs.isfinite().all():
                raise runner.non_finite(batch)
            columns = [scores.logprobs.tolist(), scores.greedy.tolist()]
            if by_token:
                columns.append([list(examples[index].labels[-counts[index] :]) for index in indices])
                columns.append([each.tolist() for each in scores.tokens[0].split([counts[at] for at in indices])])
            yield from zip(indices, map(Score, *columns), strict=True)

    for index, score in runner.retrying(lambda: attempt(list(left))):
        del left[index]
        yield index, score
