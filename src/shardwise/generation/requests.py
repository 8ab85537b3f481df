"""A call's requests. They wait in a temporary database, so that memory does not grow with their number."""

import hashlib
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from shardwise.errors import ShardwiseError, first_line
from shardwise.generation.settings import Request, Settings


@dataclass(frozen=True)
class Job:
    index: int
    request: Request
    seed: int


def seed_for(settings: Settings, repeats: int = 0) -> int:
    """A prompt samples as it would alone. One that is repeated takes the next seed each time."""
    if not settings.config.do_sample:
        return 0
    return int(torch.randint(2**62, ())) if settings.seed is None else settings.seed + repeats


class Requests:
    """All are read and checked at once, so that a bad one is refused before any work is done."""

    def __init__(self, requests: Iterable[Request], settings: Settings) -> None:
        self._settings = settings
        self.count = self.tokens = self.longest = self.most_new_tokens = 0
        self.digest = hashlib.sha256()
        """Of all the prompts' tokens."""
        # SQLite keeps a database without a name in a small cache, and the rest in a file that has no name either.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE requests (ids BLOB, new_tokens INTEGER, repeats INTEGER)")
        self._database.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        try:
            for request in requests:
                self._add(request)
        except sqlite3.OperationalError as error:
            raise ShardwiseError(
                f"The prompts' tokens cannot be stored in a temporary file: {first_line(error)}.\n"
                "Free some space, or set TMPDIR to a folder that has room."
            ) from error

    def _add(self, request: Request) -> None:
        ids, repeats = array("i", request.prompt).tobytes(), 0
        if self._settings.config.do_sample and self._settings.seed is not None:
            digest = hashlib.blake2b(ids, digest_size=12).digest()
            (repeats,) = self._database.execute("SELECT count FROM seen WHERE digest = ?", [digest]).fetchone() or [0]
            self._database.execute("REPLACE INTO seen VALUES (?, ?)", [digest, repeats + 1])
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?)", [ids, request.new_tokens, repeats])
        self.digest.update(len(ids).to_bytes(8) + ids)
        self.count, self.tokens = self.count + 1, self.tokens + len(request.prompt)
        self.longest = max(self.longest, len(request.prompt))
        self.most_new_tokens = max(self.most_new_tokens, request.new_tokens)

    def jobs(self, first: int = 0) -> Iterator[Job]:
        """In order, from this index on."""
        start = self._settings.decoder_start
        rows = self._database.execute("SELECT * FROM requests WHERE rowid > ? ORDER BY rowid", [first])
        for index, (ids, new_tokens, repeats) in enumerate(rows, first):
            prompt = array("i", ids).tolist()
            request = Request(prompt, prompt if start is None else [start], new_tokens)
            yield Job(index, request, seed_for(self._settings, repeats))

    def close(self) -> None:
        self._database.close()
