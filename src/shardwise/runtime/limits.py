"""Holds a plan's limits on a pass, the KV cache and the drafts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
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
WINDOW_MARGIN = 128
"""A sliding window keeps this many more tokens than it sees, so that a prompt can branch off a little earlier."""


class CacheShape(NamedTuple):
    """Holds the limits that a plan puts on the KV cache. The cache and the planner both take its sizes from here."""

    slots: int
    """It holds this many tokens in all, those of running rows and of prefixes."""
    rows: int
    """This many rows run at once."""
    length: int
    """A row has at most this many tokens."""
    added: int
    """A pass adds at most this many tokens."""
    seen: int
    """A pass reads at most this many tokens out of the cache at once. A longer prompt attends to them in parts."""
    snapshots: int = 0
    """This many prefixes can keep a recurrent state or a sliding window, even while all rows run."""
    quantised: bool = False
    spilled: Mapping[int, Path | None] = {}
    """These layers keep their keys and values off their devices: in a file in this folder, or else on the host."""

    @property
    def states(self) -> int:
        return self.rows + self.snapshots

    @property
    def listed(self) -> int:
        """The lengths of the running prompts add up to at most this, however much they share. So do the prefixes'."""
        return 4 * self.slots

    def slots_for(self, window: int) -> int:
        """Returns the size of the pool for layers with this sliding window, or for those without one."""
        return min(self.slots, self.states * (window + WINDOW_MARGIN) + self.added) if window else self.slots


@dataclass(frozen=True)
class DraftLimit:
    kind: Literal["self", "lookup", "assistant"]
    nodes: int = MOST_DRAFTED
    """A tree has at most this many tokens."""
    width: int = 4
    """One step of a draft model expands this many nodes of a tree."""
    steps: int = 20
    """A draft model takes at most this many steps for a tree."""
    node_cost: float = 0.002
    """Checking one more node takes this share of a token's time. A less likely node is left out."""
    step_cost: float = 0.05
    """One more step of a draft model takes this share of a token's time."""

    def shared_by(self, prompts: int) -> "DraftLimit":
        nodes = max(self.nodes // prompts, 1)
        return replace(self, nodes=nodes, width=max(self.width // prompts, 1), steps=min(self.steps, nodes))

    @property
    def slots(self) -> int:
        """Counts the cache slots that a tree takes while it is grown or checked, with its root."""
        return 1 + max(self.nodes, self.width * self.steps)


@dataclass(frozen=True)
class BatchLimit:
    tokens: int
    """A pass takes at most this many tokens."""
    prompts: int = 1
    """This many prompts decode together."""
    length_shares: LengthShares = (1, 1)
    """An encoder and a decoder may each take these shares of `tokens`."""
    row_step: int = 1
    """A padded row takes the memory of the next multiple of this many tokens."""
    cache: CacheShape | None = None
    """It is set in every plan for generation."""
    draft: DraftLimit | None = None
    """Limits each prompt's draft."""
    tile: int | None = None
    """A pass that scores or trains runs its blocks on this many tokens at a time."""
    in_flight: int = 1
    """A split model queues this many passes before it reads any. In generation they are the parts of one pass."""
    step_parts: int = 1
    """A split model decodes its rows in this many micro-batches."""
