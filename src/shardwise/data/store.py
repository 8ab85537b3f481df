"""Examples in unnamed temporary files, so that their number costs no memory and no stale copy can remain."""

import hashlib
import json
import os
import struct
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from shardwise.runtime.examples import Example, Preference, Question

_ENTRY = struct.Struct("<qiiqqq")  # offset of the tokens, number of inputs, number of labels, bytes in all, group, rank


def _extra(example: Example) -> bytes:
    """Returns what a pair or a question has besides its own tokens."""
    if isinstance(example, Preference):
        return json.dumps([example.rejected.input_ids, example.rejected.labels]).encode()
    if isinstance(example, Question):  # pandas gives arrays in place of lists
        return json.dumps(example.row, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)).encode()
    return b""


def _with_extra(ids: list[int], labels: list[int], extra: bytes) -> Example:
    if not extra:
        return Example(ids, labels)
    value = json.loads(extra)
    return Preference(ids, labels, Example(*value)) if isinstance(value, list) else Question(ids, labels, value)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing writes the buffer again, and a full disk has been reported already
        file.close()


class ExampleStore:
    def __init__(self, encoder_decoder: bool, folder: Path, after: "ExampleStore | None" = None) -> None:
        """It goes on in the two files of the store that it comes `after`, so any number of stores keep two open.

        Only the newest store in those files can be added to, and it is flushed before it is read.
        """
        self._encoder_decoder, self.folder = encoder_decoder, folder
        self._after = after  # the first store closes the files once it is collected, so each keeps the one before
        self._tokens: IO[bytes] = self._temporary() if after is None else after._tokens
        self._index: IO[bytes] = self._temporary() if after is None else after._index
        self._first = self._index.tell()
        self._hash = hashlib.blake2b(digest_size=16)
        self._count = 0
        self.hashes = array("q")
        """Each group has a hash of its tokens, by which duplicates are found."""
        self.longest = self.longest_input = self.longest_target = self.tokens = self.targets = 0

    def _temporary(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        return file

    def __len__(self) -> int:
        return self._count

    def add(self, example: Example, *, new_group: bool, rank: int = 0) -> None:
        raw = array("i", [*example.input_ids, *example.labels]).tobytes() + _extra(example)
        self._note(example, raw, self._tokens.tell(), new_group, rank)
        self._tokens.write(raw)

    def _note(self, example: Example, raw: bytes, offset: int, new_group: bool, rank: int = 0) -> None:
        tokens = raw if example.labels else raw[: 4 * len(example.input_ids)]  # a question's columns are left out
        self.hashes.append(hash((tokens, 0 if new_group else self.hashes.pop())))
        sizes = len(example.input_ids), len(example.labels), len(raw)
        self._index.write(_ENTRY.pack(offset, *sizes, len(self.hashes) - 1, rank))
        self._hash.update(struct.pack("<i", len(example.input_ids)) + raw)
        length = example.length(self._encoder_decoder)
        self._count += 1
        self.longest, self.tokens = max(self.longest, length), self.tokens + length
        for each in example.sequences:
            self.longest_input = max(self.longest_input, len(each.input_ids))
            self.longest_target = max(self.longest_target, len(each.labels))
        self.targets += example.targets(self._encoder_decoder)

    def flush(self) -> None:
        self._tokens.flush()
        self._index.flush()

    def _entry(self, index: int) -> tuple[int, ...]:
        if not 0 <= index < self._count:
            raise IndexError(index)
        return _ENTRY.unpack(os.pread(self._index.fileno(), _ENTRY.size, self._first + index * _ENTRY.size))

    def _read(self, offset: int, inputs: int, labels: int, size: int) -> tuple[Example, bytes]:
        raw, end = os.pread(self._tokens.fileno(), size, offset), 4 * (inputs + labels)
        ids = array("i", raw[:end]).tolist()
        return _with_extra(ids[:inputs], ids[inputs:], raw[end:]), raw

    def __getitem__(self, index: int) -> Example:
        return self._read(*self._entry(index)[:4])[0]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(self._count))

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def part(self, is_wanted: Callable[[int, int], bool]) -> "ExampleStore":
        """Returns a store of the examples whose group and rank are wanted. Their tokens are not copied."""
        part, last = ExampleStore(self._encoder_decoder, self.folder, self), None
        for offset, inputs, labels, size, group, rank in map(self._entry, range(self._count)):
            if is_wanted(group, rank):
                part._note(*self._read(offset, inputs, labels, size), offset, new_group=group != last)
            last = group
        part.flush()
        return part
