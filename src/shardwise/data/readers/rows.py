"""What the readers yield: rows, or the reason that one cannot be read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwise.errors import ShardwiseError

ROW_LIMIT = 16_000_000  # characters


class BadRow(Exception):
    """One row cannot be used. The message gives the cause, and the caller adds the place."""


class TooLarge(BadRow):
    """A row has more values or messages than the limit."""


class Row(NamedTuple):
    where: str
    value: Any
    """Usually a mapping. A BadRow if it could not be parsed."""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    supervised: bool


def too_large(where: str) -> ShardwiseError:
    return ShardwiseError(
        f"{where} holds a row of over {ROW_LIMIT:,} characters, which is the limit.\n"
        "Check for a quote or bracket that is never closed, split the row, or put long text in a .txt file."
    )
