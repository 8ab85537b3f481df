"""From a source's rows to records, with an account of every row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardwise.data.formats.forms import Chat, Recogniser, Record, message_of, parsed, record_of
from shardwise.data.formats.open_assistant import FlatMessages, Node, paths_through
from shardwise.data.formats.parlai import Episode, unmarked
from shardwise.data.readers.containers import TextFile, parts_of
from shardwise.data.readers.rows import BadRow, Row
from shardwise.errors import ShardwiseError
from shardwise.options.data import ReadingOptions


@dataclass(frozen=True)
class Entry:
    """Records that belong together, such as the paths of one tree, and so are never split for validation."""

    where: str
    records: Sequence[Record | TextFile]
    rows: int = 1


@dataclass
class Tally:
    """Rows read are rows used plus rows dropped."""

    skip_bad_rows: bool
    read: int = 0
    used: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    cut: int = 0
    """Examples shortened to the length limit."""
    first_bad: str | None = None

    def bad(self, where: str, error: BadRow, rows: int = 1) -> None:
        problem = f"{where}: {error}."
        if not self.skip_bad_rows:
            raise ShardwiseError(f"{problem}\nCorrect the row, or pass --skip-bad-rows.") from None
        self.dropped["bad row"] += rows
        self.first_bad = self.first_bad or problem

    @contextmanager
    def guard(self, where: str, rows: int = 1) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            self.bad(where, error, rows)


def read_entries(source: Any, options: ReadingOptions, tally: Tally) -> Iterator[Entry]:
    recogniser = Recogniser(options.column_names())
    flat = _Flat(options, tally)  # a tree's messages may be in several files
    for part in parts_of(source, options.encoding, recogniser.knows):
        if isinstance(part, TextFile):
            tally.read += 1
            yield Entry(str(part.path), [part])
        else:
            yield from _from_rows(_unwrapped(part, recogniser), recogniser, options, tally, flat)
    yield from flat.entries()


def _unwrapped(rows: Iterable[Row], recogniser: Recogniser) -> Iterator[Row]:
    """Some files are one object, such as `{"data": [...]}`, around their rows."""
    for row in rows:
        alone = isinstance(row.value, Mapping) and len(row.value) == 1
        inner = next(iter(row.value.values())) if alone and not recogniser.knows(next(iter(row.value))) else None
        if isinstance(inner, list) and inner and recogniser.accepts(inner[0]):
            yield from (Row(f"{row.where}, item {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield row


def _from_rows(
    rows: Iterable[Row], recogniser: Recogniser, options: ReadingOptions, tally: Tally, flat: "_Flat"
) -> Iterator[Entry]:
    episode, marked = None, False
    for where, value in rows:
        tally.read += 1
        try:
            form, row = recogniser.recognise(value)
            if form == "dialogue":
                episode = episode or Episode(where)
                if episode.add(row):
                    yield Entry(episode.where, [Chat(episode.messages)], episode.rows)
                    episode, marked = None, True
            elif form == "message":
                flat.add(where, row)
            elif form == "tree":
                paths = _paths(parsed(row["prompt"], "prompt"), options)
                if not paths:
                    tally.dropped[_PASSED_OVER] += 1
                yield from [Entry(where, _chats(paths))] if paths else []
            else:
                yield Entry(where, [record_of(form, row)])
        except BadRow as error:
            tally.bad(where, error)
    if episode is not None and episode.rows:
        if episode.rows > 1 and not (marked or episode.marked):
            raise unmarked(episode.where)
        yield Entry(episode.where, [Chat(episode.messages)], episode.rows)


_PASSED_OVER = "deleted, rejected, outranked, unanswered or in another language"


def _paths(root: Any, options: ReadingOptions) -> list[list[Node]]:
    message_of(root)
    wanted = not options.oasst_lang or root.get("lang") in options.oasst_lang
    return paths_through(root, options.oasst_top_k) if wanted else []


def _chats(paths: list[list[Node]]) -> list[Record]:
    return [Chat([message_of(node) for node in path]) for path in paths]


class _Flat:
    def __init__(self, options: ReadingOptions, tally: Tally) -> None:
        self._options, self._tally = options, tally
        self._messages: FlatMessages | None = None

    def add(self, where: str, row: Node) -> None:
        self._messages = self._messages or FlatMessages()
        self._messages.add(where, row)

    def entries(self) -> Iterator[Entry]:
        if self._messages is None:
            return
        left = self._messages.count
        for where, root in self._messages.trees():
            with self._tally.guard(where, rows=0):
                if paths := _paths(root, self._options):
                    used = len({node["message_id"] for path in paths for node in path})
                    left -= used
                    yield Entry(where, _chats(paths), used)
        if left:
            self._tally.dropped[_PASSED_OVER] += left
