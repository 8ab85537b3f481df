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
    check: Callable[[], None] = lambda: None
    """All processes call this after their passes, and before any update. It raises what went wrong in the loss."""


CROSS_ENTROPY = Criterion()
