"""Tells a trainer how to group and score a step's sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwise.runtime.layers.token_loss import TokenLoss


@dataclass(frozen=True)
class Criterion:
    """The default is each sequence's own cross-entropy."""

    of_pass: Callable[[Sequence[int]], TokenLoss | None] = lambda indices: None
    """Maps a pass's sequence indices to its loss."""
    together: int = 1
    """This many consecutive sequences are never split over passes."""
    share: bool = False
    """Lets a common prefix be computed once, which dropout forbids."""


CROSS_ENTROPY = Criterion()
