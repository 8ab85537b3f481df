"""Perplexity of a long text, in windows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from shardwise.errors import ShardwiseError
from shardwise.evaluation.likelihood import continuation_example, score_all
from shardwise.group import Group
from shardwise.progress import progress
from shardwise.runtime.runner import Runner

_TOKENS_AT_HAND = 1 << 16


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    loss: float
    """The mean negative log-likelihood of a token, in nats."""
    tokens: int
    """How many were scored."""

    @classmethod
    def of(cls, logprob: float, tokens: int) -> "Perplexity":
        loss = -logprob / tokens
        return cls(math.exp(loss) if loss < 700 else math.inf, loss, tokens)


@dataclass(frozen=True)
class TextPerplexity(Perplexity):
    bits_per_byte: float
    """The summed loss in bits, over the whole text's length in UTF-8."""

    @classmethod
    def over(cls, found: Perplexity, size: int) -> "TextPerplexity":
        return cls(found.perplexity, found.loss, found.tokens, found.loss * found.tokens / math.log(2) / size)


@dataclass(frozen=True)
class Windows:
    """Sliding windows, `stride` tokens apart. Each scores the tokens after its first that no earlier window scored."""

    total: int
    length: int
    stride: int

    def __post_init__(self) -> None:
        if self.total < 2:
            raise ShardwiseError(f"The text has {self.total} tokens, and perplexity needs two. Give more text.")
        if self.stride > self.length:
            raise ShardwiseError(
                f"--stride {self.stride} is longer than the window of {self.length}, so text would be skipped.\n"
                "Lower --stride."
            )

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Where each starts, where its scored tokens start, and where it ends."""
        done = 0
        for start in range(0, self.total, self.stride):
            first, end = max(start + 1, done), min(start + self.length, self.total)
            if first < end:
                yield start, first, end
            done = end

    @property
    def passed(self) -> int:
        return sum(end - start for start, _, end in self)


def perplexity(runner: Runner, ids: Sequence[int], windows: Windows, group: Group) -> Perplexity:
    """The processes share out the windows."""
    encoder_decoder = runner.structure.is_encoder_decoder
    logprob, tokens, remaining = 0.0, 0, group.share(windows)
    with progress("Windows", sum(1 for _ in windows)) as advance:
        while some := list(islice(remaining, max(_TOKENS_AT_HAND // windows.length, 1))):
            examples = [
                continuation_example(ids[start:first], ids[first:end], encoder_decoder) for start, first, end in some
            ]
            for index, score in score_all(runner, examples):
                logprob, tokens = logprob + score.logprob, tokens + examples[index].targets(encoder_decoder)
                advance(group.size, f"perplexity {Perplexity.of(logprob, tokens).perplexity:.2f}")
    return Perplexity.of(sum(group.gather(logprob)), sum(group.gather(tokens)))
