"""Open-Assistant's exports: whole trees, or flat messages that name their parents."""

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from shardwise.data.forms.messages import message_of
from shardwise.data.forms.values import truth_of
from shardwise.data.readers.rows import BadRow, Message
from shardwise.data.remarks import Remarks
from shardwise.errors import ShardwiseError

Node = Mapping[str, Any]
_OF_THE_TREE = ("message_id", "parent_id", "replies", "rank", "deleted", "review_result", "lang")


def message_in_tree(node: Node, remarks: Remarks) -> Message:
    return message_of(node, remarks, read_elsewhere=_OF_THE_TREE)


def _rank(node: Node) -> float:
    try:
        rank = float(node["rank"]) if node.get("rank") not in (None, "") else math.inf
    except (TypeError, ValueError):
        raise BadRow(f"the rank {node['rank']!r} is not a number") from None
    return math.inf if math.isnan(rank) else rank


def _is_removed(node: Node) -> bool:
    return truth_of(node.get("deleted")) is True or truth_of(node.get("review_result")) is False


def _is_reply(node: Node) -> bool:
    return message_in_tree(node, Remarks()).role == "assistant"


def _children(node: Node) -> list[Node]:
    """Returns the replies, the best ranked first."""
    children = node.get("replies") or []
    if not isinstance(children, list) or not all(isinstance(child, Mapping) for child in children):
        raise BadRow("its replies are not a list of messages")
    return sorted(children, key=_rank)


def ranked_paths(node: Node) -> list[list[Node]]:
    """Returns the path to each prompt whose replies differ in rank, followed by its best and its worst reply."""
    if _is_removed(node):
        return []
    children = [child for child in _children(node) if not _is_removed(child)]
    ranked = [child for child in children if _rank(child) < math.inf and not _is_reply(node)]
    own = [[ranked[0], ranked[-1]]] if ranked and _rank(ranked[0]) < _rank(ranked[-1]) else []
    return [[node, *path] for path in [*own, *(path for child in children for path in ranked_paths(child))]]


def paths_through(node: Node, top_k: int) -> list[list[Node]]:
    """Returns each path to a last reply, through the `top_k` best replies to each prompt and every follow-up."""
    if _is_removed(node):
        return []
    is_reply = _is_reply(node)
    branches = [paths for child in _children(node) if (paths := paths_through(child, top_k))]
    below = [path for paths in (branches if is_reply else branches[:top_k]) for path in paths]
    return [[node, *path] for path in below] or ([[node]] if is_reply else [])


class FlatMessages(AbstractContextManager["FlatMessages"]):
    """Holds messages on disk until all have come, as a reply may be anywhere in the file."""

    def __init__(self) -> None:
        self.count = 0
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE messages (id TEXT UNIQUE, parent TEXT, place TEXT, body TEXT)")
        self._database.execute("CREATE INDEX by_parent ON messages (parent)")

    def add(self, where: str, row: Node, remarks: Remarks) -> None:
        text = message_in_tree({"role": row["role"], "text": row["text"]}, remarks).content
        name, parent = str(row["message_id"]), str(row.get("parent_id") or "")
        body = json.dumps({**row, "text": text}, default=str)
        try:
            self._database.execute("INSERT INTO messages VALUES (?, ?, ?, ?)", (name, parent, where, body))
        except sqlite3.IntegrityError:
            raise BadRow(f"the message_id {name} is used twice") from None
        self.count += 1

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError) and self.count:  # otherwise it is from the user's own database
            raise ShardwiseError(
                f"Open-Assistant's messages cannot be kept in a temporary file: {error}.\n"
                "Free some space, or set TMPDIR to a folder that has some."
            ) from error

    def tree(self, identifier: str, body: str) -> Node:
        children = list(self.children(identifier)) if identifier else []
        return {**json.loads(body), "replies": [self.tree(child, text) for child, _, text in children]}

    def children(self, parent: str) -> Iterator[tuple[str, str, str]]:
        """Yields the id, place in the file and body of each reply to a message. The roots have an empty `parent`."""
        return self._database.execute("SELECT id, place, body FROM messages WHERE parent = ? ORDER BY rowid", (parent,))
