"""Open-Assistant's exports: whole trees, or flat messages that name their parents."""

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise.data.formats.forms import message_of
from shardwise.data.readers.rows import BadRow

Node = Mapping[str, Any]
_KEPT = ("message_id", "text", "role", "rank", "deleted", "review_result", "lang")


def _says(node: Node, key: str, answer: str) -> bool:
    return str(node.get(key)).strip().lower() == answer  # a CSV file holds the words


def _rank(node: Node) -> float:
    try:
        rank = float(node["rank"]) if node.get("rank") not in (None, "") else math.inf
    except (TypeError, ValueError):
        raise BadRow(f"the rank {node['rank']!r} is not a number") from None
    return math.inf if math.isnan(rank) else rank


def paths_through(node: Node, top_k: int) -> list[list[Node]]:
    """Each path to a last reply, through the `top_k` best replies to each prompt and every follow-up."""
    if _says(node, "deleted", "true") or _says(node, "review_result", "false"):
        return []
    is_reply = message_of(node).role == "assistant"
    children = node.get("replies") or []
    if not isinstance(children, list) or not all(isinstance(child, Mapping) for child in children):
        raise BadRow("its replies are not a list of messages")
    branches = [paths for child in sorted(children, key=_rank) if (paths := paths_through(child, top_k))]
    below = [path for paths in (branches if is_reply else branches[:top_k]) for path in paths]
    return [[node, *path] for path in below] or ([[node]] if is_reply else [])


class FlatMessages:
    """Holds messages on disk until all have come, as a reply may be anywhere in the file."""

    def __init__(self) -> None:
        self.count = 0
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE messages (id TEXT UNIQUE, parent TEXT, place TEXT, body TEXT)")
        self._database.execute("CREATE INDEX by_parent ON messages (parent)")

    def add(self, where: str, row: Node) -> None:
        message_of(row)
        parent = str(row.get("parent_id") or "")
        body = json.dumps({key: row.get(key) for key in _KEPT}, default=str)
        try:
            self._database.execute(
                "INSERT INTO messages VALUES (?, ?, ?, ?)", (str(row["message_id"]), parent, where, body)
            )
        except sqlite3.IntegrityError:
            raise BadRow(f"the message_id {row['message_id']} is used twice") from None
        self.count += 1

    def trees(self) -> Iterator[tuple[str, Node]]:
        try:
            yield from self._children("")
        finally:
            self._database.close()

    def _children(self, parent: str) -> Iterator[tuple[str, Node]]:
        query = "SELECT id, place, body FROM messages WHERE parent = ? ORDER BY rowid"
        for identifier, where, body in self._database.execute(query, (parent,)):
            replies = [child for _, child in self._children(identifier)] if identifier else []
            yield where, {**json.loads(body), "replies": replies}
