"""The records that rows become, whatever their form in a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardwise.data.readers.rows import Chat
from shardwise.runtime.examples import Example

Wanted = Literal["replies", "pairs", "prompts"]
"""Says what an objective learns from."""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class PaddedExample(Example):
    mask: Sequence[int]


@dataclass(frozen=True)
class Choice:
    chosen: Pair | Chat
    rejected: Pair | Chat


@dataclass(frozen=True)
class Prompt:
    prompt: str | Chat
    row: Mapping[str, Any]
    """Reward functions get these columns."""


Record = Text | Pair | Chat | Example | Choice | Prompt
