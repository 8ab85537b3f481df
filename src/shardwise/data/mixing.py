"""Which examples make up each step. It is a function of the step alone, so a run can resume anywhere."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from shardwise.data.dataset import Dataset
from shardwise.runtime.examples import Example


def shuffled(index: int, count: int, key: object) -> int:
    """Returns where a random permutation of `range(count)` sends an index, without storing the permutation.

    A Feistel network permutes the next power of four; a result past the end goes through it again.
    """
    bits = max((count - 1).bit_length() + 1, 4) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(digest) % (1 << bits)
        index = left << bits | right
        if index < count:
            return index


@dataclass(frozen=True)
class Mixture:
    sources: Sequence[Dataset]
    weights: Sequence[float]
    batch_size: int
    seed: int

    @property
    def size(self) -> int:
        """Counts examples in an epoch."""
        return sum(len(source.examples) for source in self.sources)

    @property
    def steps_in_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def batch(self, step: int) -> list[tuple[str, Example]]:
        """Returns the examples of a step, counted from 0, each with its source's name."""
        epoch, within = divmod(step, self.steps_in_epoch)
        places = range(within * self.batch_size, min((within + 1) * self.batch_size, self.size))
        picks = [self._by_weight(epoch * self.size + at) if self.weights else self._once(epoch, at) for at in places]
        return [(source.name, source.examples[index]) for source, index in picks]

    def _once(self, epoch: int, place: int) -> tuple[Dataset, int]:
        index = shuffled(place, self.size, (self.seed, epoch))
        for source in self.sources[:-1]:
            if index < len(source.examples):
                return source, index
            index -= len(source.examples)
        return self.sources[-1], index

    def _by_weight(self, place: int) -> tuple[Dataset, int]:
        """Returns the example at a place in the endless stream of weighted examples.

        The first source takes its share of all places, evenly spaced. The second takes its share of the places
        that remain, and so on. Each source is shuffled again whenever it has been used up.
        """
        weights = [Fraction(weight) for weight in self.weights]
        for number, source in enumerate(self.sources):
            share = weights[number] / sum(weights[number:])
            before, after = (math.floor(count * share + Fraction(1, 2)) for count in (place, place + 1))
            if after > before:
                lap, index = divmod(before, len(source.examples))
                return source, shuffled(index, len(source.examples), (self.seed, number, lap))
            place -= before
        raise AssertionError("the last source takes every place that is left")
