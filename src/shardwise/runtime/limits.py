"""The sizes that a plan allows a pass, and a generation's cache and drafts."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardwise.runtime.examples import LengthShares

ROWS_PICKED_TOGETHER = 32
"""On an accelerator, by logits processors and sampling."""
MOST_DRAFTED = 63
"""Tokens in one pass. With their root they are the most rows that a CPU multiplies by a weight in place."""
SORTED_BATCHES = 16
"""Where a batch must drain before the next starts, this many batches' prompts are sorted by length at a time."""
MOST_LEAD = 64
"""In batches: how far later prompts may get ahead of the oldest unfinished one, whose result they must wait for."""


class CacheShape(NamedTuple):
    pools: int
    """One for each prompt that is being decoded or kept."""
    slots: int
    """The tokens that each pool holds."""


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
    """How much work fits at once."""

    tokens: int
    """In one pass through the model."""
    prompts: int = 1
    """Decoded together."""
    length_shares: LengthShares = (1, 1)
    """The shares of `tokens` that an encoder and a decoder may each take."""
    row_step: int = 1
    """A padded row takes the memory of the next multiple of this many tokens."""
    cache: CacheShape | None = None
    """Of the lasting cache, if prompts can join a decoding."""
    draft: DraftLimit | None = None
    """For each prompt."""
