"""ParlAI's dialogue format: a line of tab-separated `name:value` fields for each turn."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.data.readers.rows import BadRow, Message
from shardwise.data.remarks import Remarks, plain
from shardwise.errors import ShardwiseError

_MOST_UNMARKED = 1000


def is_dialogue(lines: Sequence[str]) -> bool:
    names = [{plain(field.partition(":")[0]) for field in line.split("\t") if ":" in field} for line in lines]
    return any("text" in line and line & {"labels", "eval_labels"} for line in names)


def turn_of(line: str) -> dict[str, Any]:
    row: dict[str, Any] = {"labels": [], "episode_done": False}
    for field in filter(str.strip, line.split("\t")):
        name, colon, value = field.partition(":")
        if not colon:
            raise BadRow(f"the field {field[:40]!r} is not written as name:value")
        if plain(name) in ("labels", "eval_labels"):
            row["labels"] = [_unescaped(label) for label in value.split("|")]
        else:
            row[plain(name)] = _unescaped(value)
    return row


def _unescaped(value: str) -> str:
    return value.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")


def unmarked(where: str) -> ShardwiseError:
    return ShardwiseError(
        f"{where}: rows have text and labels but no episode_done, so they may be one dialogue or separate rows.\n"
        "Add episode_done, or use --columns prompt=text,completion=labels, or --dataset-text-field text."
    )


class Episode:
    """Collects turns until one says that the episode is done."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.rows = 0
        self.marked = False
        """Says whether any row has said if the episode is done."""
        self.messages: list[Message] = []

    def add(self, row: Mapping[str, Any], remarks: Remarks) -> bool:
        """Returns whether the episode has ended. Several labels are alternatives, and the first is taken."""
        text, labels = row.get("text"), row.get("labels") or ""
        label, *others = labels if isinstance(labels, list | tuple) else [labels]
        if not isinstance(text, str) or not isinstance(label, str):
            raise BadRow("its text and labels are not text; for the text alone, use --dataset-text-field text")
        if others:
            remarks.note("labels", "Where a turn has several labels, only the first is used.")
        if self.messages and self.messages[-1].role == "user":  # the turn before had no label
            text = f"{self.messages.pop().content}\n{text}"
        self.messages.append(Message("user", text, supervised=False))
        if label:
            self.messages.append(Message("assistant", label, supervised=True))
        self.rows += 1
        self.marked = self.marked or "episode_done" in row
        if self.rows > _MOST_UNMARKED and not self.marked:
            raise unmarked(self.where)
        return plain(row.get("episode_done")) in ("true", "1")
