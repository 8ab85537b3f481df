"""Perplexity of a long text, in windows, and of data in any of the training formats."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from shardwise.data.dataset import Dataset
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group, in_order
from shardwise.progress import progress
from shardwise.runtime.examples import Example
from shardwise.runtime.runner import Runner
from shardwise.tasks.evaluation.framing import Framing
from shardwise.tasks.evaluation.likelihood import score_all

TOKENS_AT_HAND = 1 << 16


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    loss: float
    """This is the mean negative log-likelihood of a token, in nats."""
    tokens: int
    """Says how many were scored."""

    @classmethod
    def of(cls, logprob: float, tokens: int) -> "Perplexity":
        loss = -logprob / tokens
        return cls(math.exp(loss) if loss < 700 else math.inf, loss, tokens)


@dataclass(frozen=True)
class TextPerplexity(Perplexity):
    bits_per_byte: float
    """This is the text's loss in bits, over its length in UTF-8. A token that was only context has the mean loss."""


class Windows:
    """Slides windows over a text's tokens, `stride` apart. Each scores the tokens that no earlier window scored."""

    def __init__(self, ids: Sequence[int], length: int, stride: int, framing: Framing) -> None:
        self.ids, self.length, self.stride, self.framing = ids, length, stride, framing
        if len(ids) < (least := 1 if framing.scores_first else 2):
            raise ShardwiseError(f"The text has {len(ids)} tokens, and perplexity needs two. Give more text.")
        if length - framing.added < least:
            raise ShardwiseError(f"A window of {length} has no room beside its special tokens. Raise --max-length.")
        if stride > length:
            raise ShardwiseError(
                f"--stride {stride} is longer than the window of {length}, so text would be skipped.\nLower --stride."
            )
        self.passed = sum(framing.added + end - start for start, _, end in self)
        """Counts the tokens of all windows."""

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Yields where each starts, where its scored tokens start, and where it ends."""
        done, room, total = 0, self.length - self.framing.added, len(self.ids)
        for start in range(0, total, min(self.stride, room)):
            first, end = max(start if self.framing.scores_first else start + 1, done), min(start + room, total)
            if first < end:
                yield start, first, end
            done = end


def perplexity(runner: Runner, windows: Windows, size: int, group: Group) -> TextPerplexity:
    """The text has this `size` in UTF-8. The processes share out the windows."""
    ids, framing, logprob, tokens = windows.ids, windows.framing, 0.0, 0
    mine = ((start, framing.window(ids[start:first], ids[first:end])) for start, first, end in group.share(windows))
    with progress("Windows", sum(1 for _ in windows)) as advance:
        for _, (more, count) in _scores(runner, mine, windows.length):
            logprob, tokens = logprob + more, tokens + count
            advance(group.size, f"perplexity {Perplexity.of(logprob, max(tokens, 1)).perplexity:.2f}")
    found = Perplexity.of(sum(group.all_gather(logprob)), sum(group.all_gather(tokens)))
    return TextPerplexity(**vars(found), bits_per_byte=found.loss * max(found.tokens, len(ids)) / math.log(2) / size)


def dataset_losses(
    runner: Runner, sources: Sequence[Dataset], group: Group, each_example: Callable[[float, int], None] | None = None
) -> tuple[Perplexity, dict[str, Perplexity]]:
    """Returns the perplexity over all sources, and that of each source. The examples are divided among the processes.

    `each_example` gets every example's log-probability and number of supervised tokens, in order, on every process.
    """
    totals = {}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source in sources:
            totals[source.name], store = 0.0, source.examples
            own = _scores(runner, ((at, store[at]) for at in group.share(range(len(store)))), store.longest)
            for logprob, tokens in in_order(group.pooled(([each] for each in own), lead=TOKENS_AT_HAND)):
                totals[source.name] += logprob
                advance(1, source.name)
                if each_example is not None:
                    each_example(logprob, tokens)
    overall = Perplexity.of(sum(totals.values()), sum(source.examples.targets for source in sources))
    return overall, {source.name: Perplexity.of(totals[source.name], source.examples.targets) for source in sources}


def _scores(
    runner: Runner, examples: Iterator[tuple[int, Example]], longest: int
) -> Iterator[tuple[int, tuple[float, int]]]:
    """Takes numbered examples a few at a time. Yields each one's number, log-probability and supervised tokens."""
    while some := list(islice(examples, max(TOKENS_AT_HAND // longest, 1))):
        for at, score in score_all(runner, [example for _, example in some]):
            yield some[at][0], (score.logprob, some[at][1].targets(runner.structure.is_encoder_decoder))
