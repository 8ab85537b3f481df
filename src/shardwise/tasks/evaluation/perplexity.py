"""Perplexity of a long text, in windows, and of data in any of the training formats."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from shardwise.data.dataset import Dataset
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group, in_order
from shardwise.progress import progress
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

    @classmethod
    def over(cls, found: Perplexity, tokens: int, size: int) -> "TextPerplexity":
        bits = found.loss * max(found.tokens, tokens) / math.log(2)
        return cls(found.perplexity, found.loss, found.tokens, bits / size)


@dataclass(frozen=True)
class Windows:
    """Slides windows over a text's tokens, `stride` apart. Each scores the tokens that no earlier window scored."""

    total: int
    length: int
    stride: int
    added: int = 0
    """Says how much of a window's length goes to tokens that are not the text's, such as a start token."""
    scores_first: bool = False
    """Says whether a start token lets a window's first token be scored. Without one, that token is only context."""

    def __post_init__(self) -> None:
        if self.total < (1 if self.scores_first else 2):
            raise ShardwiseError(f"The text has {self.total} tokens, and perplexity needs two. Give more text.")
        if self.length - self.added < (1 if self.scores_first else 2):
            raise ShardwiseError(
                f"A window of {self.length} has no room beside its special tokens. Raise --max-length."
            )
        if self.stride > self.length:
            raise ShardwiseError(
                f"--stride {self.stride} is longer than the window of {self.length}, so text would be skipped.\n"
                "Lower --stride."
            )

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Yields where each starts, where its scored tokens start, and where it ends."""
        done, room = 0, self.length - self.added
        for start in range(0, self.total, min(self.stride, room)):
            first, end = max(start if self.scores_first else start + 1, done), min(start + room, self.total)
            if first < end:
                yield start, first, end
            done = end

    @property
    def passed(self) -> int:
        return sum(self.added + end - start for start, _, end in self)


def perplexity(runner: Runner, ids: Sequence[int], windows: Windows, framing: Framing, group: Group) -> Perplexity:
    """The processes share out the windows."""
    encoder_decoder = runner.structure.is_encoder_decoder
    logprob, tokens, remaining = 0.0, 0, group.share(windows)
    with progress("Windows", sum(1 for _ in windows)) as advance:
        while some := list(islice(remaining, max(TOKENS_AT_HAND // windows.length, 1))):
            examples = [framing.window(ids[start:first], ids[first:end]) for start, first, end in some]
            for index, score in score_all(runner, examples):
                logprob, tokens = logprob + score.logprob, tokens + examples[index].targets(encoder_decoder)
                advance(group.size, f"perplexity {Perplexity.of(logprob, max(tokens, 1)).perplexity:.2f}")
    return Perplexity.of(sum(group.all_gather(logprob)), sum(group.all_gather(tokens)))


def dataset_losses(
    runner: Runner, sources: Sequence[Dataset], group: Group, each_example: Callable[[float, int], None] | None = None
) -> tuple[Perplexity, dict[str, Perplexity]]:
    """Returns the perplexity over all sources, and that of each source. The examples are divided among the processes.

    `each_example` gets every example's log-probability and number of supervised tokens, in order, on every process.
    """
    totals = {}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source in sources:
            totals[source.name] = 0.0
            for logprob, tokens in in_order(group.pooled(_own_scores(runner, source, group), lead=TOKENS_AT_HAND)):
                totals[source.name] += logprob
                advance(1, source.name)
                if each_example is not None:
                    each_example(logprob, tokens)
    overall = Perplexity.of(sum(totals.values()), sum(source.examples.targets for source in sources))
    return overall, {source.name: Perplexity.of(totals[source.name], source.examples.targets) for source in sources}


def _own_scores(runner: Runner, source: Dataset, group: Group) -> Iterator[list[tuple[int, tuple[float, int]]]]:
    """Yields the index, log-probability and number of supervised tokens of each of this process's examples."""
    store = source.examples
    mine = group.share(range(len(store)))
    while indices := list(islice(mine, max(TOKENS_AT_HAND // store.longest, 1))):
        examples = [store[index] for index in indices]
        for at, score in score_all(runner, examples):
            yield [(indices[at], (score.logprob, examples[at].targets(runner.structure.is_encoder_decoder)))]
