"""Keeps prefixes in files between runs. A file holds one pool's slots for a run of tokens, or a recurrent state.

Its name is a hash of the model's identity and of all the tokens up to its end, so prefixes share their files, and a
foreign file is never looked for. After a line with the version come its tensors, each with a length and a checksum
that also covers the name. An empty record ends it.
"""

import hashlib
import logging
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

import safetensors.torch
import torch

from shardwise.errors import first_line
from shardwise.kernels.slot_lookup import EMPTY, Indices
from shardwise.runtime.cache.paged import PagedCache, Row
from shardwise.runtime.layers.slot_pool import SlotPool

logger = logging.getLogger(__name__)

RUN = 64
"""A file has this many tokens. Only the last before a recurrent state may have fewer."""
PATTERN = "*.prefix"
_VERSION = b"shardwise prefix 1\n"
_RECORD = struct.Struct("<QI")
_STATE = -1  # in place of a pool's number

Part = tuple[int, int, int]
"""Describes a file by its pool, and the positions at which it starts and stops."""


class PrefixFolder:
    def __init__(self, path: Path, identity: str, most_bytes: int) -> None:
        self._path, self._identity, self._most_bytes, self._has_warned = path, identity, most_bytes, False
        self._files: dict[str, os.stat_result] = {}
        """Remembers each file by its name, because asking about them all again can take longer than a prompt."""

    def _names(self, row: Row) -> Callable[[Part], Path]:
        digests = [hashlib.sha256(repr((_VERSION, self._identity, row.key)).encode()).digest()]
        for start in range(0, len(row.tokens), RUN):
            digests.append(hashlib.sha256(digests[-1] + row.tokens[start : start + RUN].tobytes()).digest())

        def name(part: Part) -> Path:
            pool, start, stop = part
            digest = hashlib.sha256(digests[start // RUN] + row.tokens[start - start % RUN : stop].tobytes())
            return self._path / f"{'state' if pool == _STATE else pool}-{stop}-{digest.hexdigest()}.prefix"

        return name

    def save(self, cache: PagedCache, row: Row) -> None:
        """Writes what the folder lacks of a row, in place of the files that were least recently used."""
        stop = row.length if cache.layers.recurrent else row.length - row.length % RUN
        if row.key is None or stop < RUN:
            return
        name, now = self._names(row), time.time_ns()
        parts = {name(part): part for part in _parts(cache, 0, stop)}
        try:
            self._list_files()
            for at, (path, (number, start, end)) in enumerate(parts.items()):
                pool = [*cache.pools, cache.states][number]
                slots = row.state if number == _STATE else row.slots[number][start:end]
                if path.name not in self._files and (slots != EMPTY).all():
                    size = 256 + sum(256 + len(slots) * each[0].nbytes for each in pool.tensors.values())
                    if not self._make_room(size, spared={each.name for each in parts}):
                        return
                    _write(path, pool, slots)
                with suppress(FileNotFoundError):  # A prefix loses its end before its beginning.
                    os.utime(path, ns=(now, now - 1000 * at))
                    self._files[path.name] = path.stat()
        except OSError as error:
            if not self._has_warned:
                logger.warning("A prefix cannot be kept in %s: %s.", self._path, first_line(error))
            self._has_warned = True

    def _list_files(self) -> None:
        """Another process may share the folder, and add, use or remove a file at any time."""
        names = {name for name in os.listdir(self._path) if name.endswith(PATTERN[1:])}  # noqa: PTH208 (Paths are slow)
        self._files = {name: found for name, found in self._files.items() if name in names}
        for name in names - self._files.keys():
            with suppress(FileNotFoundError):
                self._files[name] = (self._path / name).stat()

    def _make_room(self, size: int, spared: set[str]) -> bool:
        excess = sum(found.st_size for found in self._files.values()) + size - self._most_bytes
        while excess > 0 and (others := self._files.keys() - spared):
            path = self._path / min(others, key=lambda name: self._files[name].st_mtime_ns)
            known = self._files.pop(path.name)
            with suppress(FileNotFoundError):
                if (found := path.stat()).st_mtime_ns > known.st_mtime_ns:  # Another process has used it since.
                    self._files[path.name] = found
                    continue
                path.unlink()
            excess -= known.st_size
        return excess <= 0

    def load(self, cache: PagedCache, row: Row) -> None:
        """Gives an unread row the longest prefix that the folder has, if that is much longer than the one it has."""
        if row.key is None or row.prompt.all_logits or row.unread <= RUN:
            return
        name, stops = self._names(row), set(range(RUN, len(row.tokens), RUN))
        with suppress(OSError):
            if cache.layers.recurrent:
                self._list_files()
                numbers = (each.split("-")[1] for each in self._files if each.startswith("state-"))
                stops = {int(number) for number in numbers if number.isdecimal()}
            for stop in sorted((stop for stop in stops if row.length + RUN <= stop < len(row.tokens)), reverse=True):
                is_there = all(name(part).exists() for part in _parts(cache, row.length, stop, seen=True)[::-1])
                if is_there and _fill(cache, row, stop, name):
                    return


def _parts(cache: PagedCache, start: int, stop: int, *, seen: bool = False) -> list[Part]:
    """Lists the files between two positions. With `seen`, a sliding window's are just those that it still sees."""
    firsts = [max(stop - window, 0) if window and seen else start for window in cache.layers.windows]
    parts = [
        (pool, at, min(at + RUN, stop))
        for pool, first in enumerate(firsts)
        for at in range(first - first % RUN, stop, RUN)
    ]
    return sorted(parts, key=lambda part: part[1]) + ([(_STATE, stop - 1, stop)] if cache.layers.recurrent else [])


def _fill(cache: PagedCache, row: Row, stop: int, name: Callable[[Part], Path]) -> bool:
    """Reads a row's slots up to `stop`. If files are damaged, they go, and the row has only what memory holds."""
    parts, firsts, is_sound = _parts(cache, row.length, stop, seen=True), cache.skip(row, stop), True
    for pool, start, end in parts:
        first = max(start, firsts[pool])
        slots = row.state if pool == _STATE else row.slots[pool][first:end]
        if not _read(path := name((pool, start, end)), [*cache.pools, cache.states][pool], slots):
            is_sound = False
            with suppress(OSError):
                path.unlink()
    if not is_sound:
        cache.clear(row)
        cache.find_prefix(row)
    return is_sound


def _checksum(path: Path, number: int, record: bytes) -> int:
    return zlib.crc32(record, zlib.crc32(f"{path.name} {number}".encode()))


def _write(path: Path, pool: SlotPool, slots: Indices) -> None:
    """A temporary file is readable only by its owner. One that a kill leaves is removed like any old file."""
    records = (safetensors.torch.save({key: pool.read(key, torch.from_numpy(slots)).cpu()}) for key in pool.tensors)
    descriptor, partial = tempfile.mkstemp(PATTERN[1:], "partial-", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_VERSION)
            for number, record in enumerate(chain(records, [b""])):
                file.writelines([_RECORD.pack(len(record), _checksum(path, number, record)), record])
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _read(path: Path, pool: SlotPool, slots: Indices) -> bool:
    """Puts a file's last tokens in these slots, and says whether all of it was sound."""
    with suppress(OSError, struct.error), path.open("rb") as file:
        most = os.fstat(file.fileno()).st_size
        for number in count() if file.read(len(_VERSION)) == _VERSION else ():
            size, checksum = _RECORD.unpack(file.read(_RECORD.size))
            if _checksum(path, number, record := file.read(min(size, most))) != checksum:
                break
            if not record:
                return True
            for key, found in safetensors.torch.load(record).items():
                pool.tensor(key, found.shape[1:], found.dtype, pool.tensors.get(key, found).device)
                pool.write(key, torch.from_numpy(slots), found[-len(slots) :])
    return False
