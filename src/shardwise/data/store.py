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

from shardwise.examples import Example, Preference, Question

_ENTRY = struct.Struct("<qiiqq")  # offset of the tokens, number of inputs, number of labels, bytes in all, group


def _extra(example: Example) -> bytes:
    """What a pair or a question has besides its own tokens."""
    if isinstance(example, Preference):
        return json.dumps([example.rejected.input_ids, example.rejected.labels]).encode()
    return json.dumps(example.row).encode() if isinstance(example, Question) else b""


def _with_extra(ids: list[int], labels: list[int], extra: bytes) -> Example:
    if not extra:
        return Example(ids, labels)
    value = json.loads(extra)
    return Preference(ids, labels, Example(*value)) if isinstance(value, list) else Question(ids, labels, value)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing writes the buffer again, and a full disk has been reported already
        file.close()


class ExampleStore:
    def __init__(self, encoder_decoder: bool, folder: Path | None, parent: "ExampleStore | None" = None) -> None:
        self._encoder_decoder, self._folder, self._parent = encoder_decoder, folder, parent
        self._tokens: IO[bytes] = parent._tokens if parent else self._temporary()
        self._index = self._temporary()
        self._hash = hashlib.blake2b(digest_size=16)
        self._count = self._end = 0
        self.longest_input = self.longest_target = 0
        self.groups = self.longest = self.tokens = self.targets = 0

    def _temporary(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        return file

    def __len__(self) -> int:
        return self._count

    def add(self, example: Example, *, new_group: bool) -> None:
        raw = array("i", [*example.input_ids, *example.labels]).tobytes() + _extra(example)
        self._tokens.write(raw)
        self._note(example, raw, self._end, new_group)
        self._end += len(raw)

    def _note(self, example: Example, raw: bytes, offset: int, new_group: bool) -> None:
        self.groups += new_group
        self._index.write(_ENTRY.pack(offset, len(example.input_ids), len(example.labels), len(raw), self.groups - 1))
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

    def _read(self, index: int) -> tuple[Example, bytes, int, int]:
        if not 0 <= index < self._count:
            raise IndexError(index)
        self.flush()
        entry = os.pread(self._index.fileno(), _ENTRY.size, index * _ENTRY.size)
        offset, inputs, labels, size, group = _ENTRY.unpack(entry)
        raw, end = os.pread(self._tokens.fileno(), size, offset), 4 * (inputs + labels)
        ids = array("i", raw[:end]).tolist()
        return _with_extra(ids[:inputs], ids[inputs:], raw[end:]), raw, offset, group

    def __getitem__(self, index: int) -> Example:
        return self._read(index)[0]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(self._count))

    @property
    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    @property
    def folder(self) -> Path:
        return self._folder or Path(tempfile.gettempdir())

    def split(self, is_held_out: Callable[[int], bool]) -> tuple["ExampleStore", "ExampleStore"]:
        """The rest, and the groups for which the function is true."""
        sides = [ExampleStore(self._encoder_decoder, self._folder, self) for _ in range(2)]
        for index in range(self._count):
            example, raw, offset, group = self._read(index)
            sides[is_held_out(group)]._note(example, raw, offset, new_group=True)
        for side in sides:
            side.flush()
        return sides[0], sides[1]
