"""Rows as the readers yield them, the records that they become, and the reasons that one cannot be used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardwise.errors import ShardwiseError
from shardwise.runtime.examples import Example

ROW_LIMIT = 16_000_000  # characters
Wanted = Literal["replies", "pairs", "prompts", "answers"]
"""Says what an objective learns from. Metrics want `answers`, which are prompts with their references."""


class BadRow(Exception):
    """One row cannot be used. The message gives the cause, and the caller adds the place."""


class IsPair(BadRow):
    """A row is a preference pair, and the objective takes none."""


class Row(NamedTuple):
    where: str
    value: Any
    """This is usually a mapping, or a BadRow if the row could not be parsed."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    """The role is system, developer, user, assistant or tool."""
    content: str
    supervised: bool
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    answers: ToolCall | None = None
    """For a tool's result, this holds the name and id of its call, as far as they are given."""

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The template gets these, from a row's `chat_template_kwargs`."""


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


Record = str | Pair | Chat | PaddedExample | Choice | Prompt
"""A string is a row of plain text."""


def too_large(where: str) -> ShardwiseError:
    return ShardwiseError(
        f"{where} holds a row of over {ROW_LIMIT:,} characters, which is the limit.\n"
        "Check for a quote or bracket that is never closed, split the row, or put long text in a .txt file."
    )
