"""The likelihood of examples' targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
    left = [index for index, count in enumerate(counts) if count]
    for at, (logprobs, greedy) in runner.scored([examples[index] for index in left]):
        tokens = (list(examples[left[at]].labels[-len(logprobs) :]), logprobs) if by_token else ()
        yield left[at], Score(sum(logprobs), all(greedy), *tokens)
