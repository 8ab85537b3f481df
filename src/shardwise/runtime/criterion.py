"""What an objective tells a trainer about a step's sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwise.runtime.layers.token_loss import TokenLoss


@dataclass(frozen=True)
class Criterion:
    """By default, the cross-entropy of each sequence by itself."""

    of_pass: Callable[[Sequence[int]], TokenLoss | None] = lambda indices: None
    """Given the indices of a pass's sequences."""
    together: int = 1
    """This many consecutive sequences are never split over passes."""
    share: bool = False
    """Whether a common beginning may be read once, as it may without dropout."""


CROSS_ENTROPY = Criterion()
