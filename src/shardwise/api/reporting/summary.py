"""What is known about a training run, apart from its metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise.data.dataset import Dataset
from shardwise.planning.plan import Plan


@dataclass(frozen=True)
class RunSummary:
    name: str
    settings: Mapping[str, Any]
    """These are spelt as in the recipe."""
    plan: Plan
    sources: Sequence[Dataset]
    held_out: Sequence[Dataset]
    steps: int
    """The whole run has this many steps."""
    version: str
