"""Chooses the part of a source that is held out for validation, from the source's content alone.

Rows are ranked by a hash of their values, and the first are held out. Text files are ranked alike, and held out up to
their share of the characters. So the choice is the same for any seed, tokenizer, length, file name and order of rows,
and a larger share contains a smaller.
"""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy

from shardwise.data.forms.records import Entry
from shardwise.data.readers.containers import TextFile
from shardwise.data.remarks import plain

_HELD_OUT, _TRAINED_ON = -1, 1 << 56  # ranks below and above those of all rows
_FEWEST_CHARACTERS = 16


class Split:
    """This is the split of one source. Its rule is known once `ranked` has given every entry."""

    def __init__(self, percentage: float, encoding: str) -> None:
        self._share, self._encoding = percentage / 100, encoding
        self._rows_held = self._last_held = _HELD_OUT

    def ranked(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Gives each entry its rank. Text files come last, and one of them may come in two parts."""
        ranks, texts = array("q"), []
        for entry in entries:
            if isinstance(file := entry.records[0], TextFile):
                texts.append(file)
            else:
                ranks.append(_rank_of(entry.content))
                yield replace(entry, rank=ranks[-1])
        yield from self._divided(texts)
        if len(ranks) > 1:
            ordered = numpy.frombuffer(ranks, numpy.int64)
            ordered.sort()
            held = min(max(round(len(ranks) * self._share), 1), len(ranks) - 1)
            # Equal rows stay on one side, unless the source has no others.
            self._last_held = min(ranks[held - 1], ranks[-1] - 1)
            self._rows_held = held if ranks[0] == ranks[-1] else 0

    def is_held_out(self, group: int, rank: int) -> bool:
        return rank <= self._last_held or (rank != _TRAINED_ON and group < self._rows_held)

    def _divided(self, files: list[TextFile]) -> Iterator[Entry]:
        measured = sorted(((*self._hash_and_size(file), file) for file in files), key=lambda each: each[0])
        total = sum(size for _, size, _ in measured)
        to_hold = min(max(round(total * self._share), min(_FEWEST_CHARACTERS, total // 2)), total - 1)
        for _, size, file in measured:
            held = max(min(to_hold, size), 0)
            to_hold -= held
            if held < size or not size:
                yield Entry(str(file.path), [replace(file, stop=size - held)], rank=_TRAINED_ON)
            if held:
                rows = 1 if held == size else 0  # a file counts as one row, however it is divided
                yield Entry(str(file.path), [replace(file, start=size - held)], rows, rank=_HELD_OUT)

    def _hash_and_size(self, file: TextFile) -> tuple[bytes, int]:
        digest, size = hashlib.blake2b(digest_size=8), 0
        for chunk in file.chunks(self._encoding):
            digest.update(chunk.encode(errors="replace"))
            size += len(chunk)
        return digest.digest(), size


def _rank_of(content: Any) -> int:
    """Hashes a row's values as text, so that it has the same rank in JSON, in a table and in Python."""
    texts, waiting = [], [content]
    while waiting:
        value = waiting.pop()
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping):
            waiting += [value[key] for key in sorted(value, key=plain)]
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, str | int | float) and value == value and value != "":  # NaN is pandas' empty cell
            texts.append(str(value))
    return int.from_bytes(hashlib.blake2b("\0".join(texts).encode(errors="replace"), digest_size=7).digest())
