"""What the readers yield: rows, or the reason that one cannot be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise.errors import ShardwiseError

ROW_LIMIT = 16_000_000  # characters


class BadRow(Exception):
    """One row cannot be used. The message gives the cause, and the caller adds the place."""


class IsPair(BadRow):
    """A row is a preference pair, and the objective takes none."""


class PairsGiven(ShardwiseError):
    """The refusal of such a row."""


class Row(NamedTuple):
    where: str
    value: Any
    """Usually a mapping. A BadRow if it could not be parsed."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    """system, developer, user, assistant or tool."""
    content: str
    supervised: bool
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    answers: ToolCall | None = None
    """For a tool's result, the name and id of its call, as far as they are given."""

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template, from a row's `chat_template_kwargs`."""


def too_large(where: str) -> ShardwiseError:
    return ShardwiseError(
        f"{where} holds a row of over {ROW_LIMIT:,} characters, which is the limit.\n"
        "Check for a quote or bracket that is never closed, split the row, or put long text in a .txt file."
    )
