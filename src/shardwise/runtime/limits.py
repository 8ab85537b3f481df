"""Holds a plan's limits on a pass, the KV cache and the drafts."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardwise.runtime.examples import LengthShares

ROWS_PICKED_TOGETHER = 32
"""An accelerator picks tokens for this many rows at once."""
MOST_DRAFTED = 63
"""A pass verifies at most this many tokens. With their root they fill the C kernels' 64 rows."""
SORTED_BATCHES = 16
"""Where a batch must drain before the next starts, this many batches' prompts are sorted by length at a time."""
MOST_LEAD = 64
"""Later prompts may get this many batches ahead of the oldest unfinished one, as their results wait for it."""


class CacheShape(NamedTuple):
    pools: int
    """Each running or cached prompt has one pool."""
    slots: int
    """A pool holds this many tokens."""


@dataclass(frozen=True)
class DraftLimit:
    kind: Literal["self", "lookup", "assistant"]
    nodes: int = MOST_DRAFTED
    """The most tokens in one tree."""
    width: int = 4
    """The nodes of a tree that one step of a draft model expands."""
    steps: int = 20
    """The most steps of a draft model for one tree."""
    node_cost: float = 0.002
    """The time to check one more node, as a share of the time for a token. A less likely node is left out."""
    step_cost: float = 0.05
    """The same for one more step of a draft model."""

    def shared_by(self, prompts: int) -> "DraftLimit":
        nodes = max(self.nodes // prompts, 1)
        return replace(self, nodes=nodes, width=max(self.width // prompts, 1), steps=min(self.steps, nodes))

    @property
    def slots(self) -> int:
        """For a tree that is being grown or checked, with its root."""
        return 1 + max(self.nodes, self.width * self.steps)


@dataclass(frozen=True)
class BatchLimit:
    tokens: int
    """A pass takes at most this many tokens."""
    prompts: int = 1
    """This many prompts decode together."""
    length_shares: LengthShares = (1, 1)
    """The shares of `tokens` that an encoder and a decoder may each take."""
    row_step: int = 1
    """A padded row takes the memory of the next multiple of this many tokens."""
    cache: CacheShape | None = None
    """It sizes the prefix cache, under continuous batching."""
    draft: DraftLimit | None = None
    """Limits each prompt's draft."""
