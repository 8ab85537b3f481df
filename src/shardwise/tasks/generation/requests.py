"""A call's requests. They wait in a temporary database, so that memory does not grow with their number."""

import hashlib
import sqlite3
from array import array
from collections.abc import Iterable, Iterator

from shardwise.errors import ShardwiseError, first_line
from shardwise.machine.random_state import fresh_seed
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.settings import Request, Settings


def seed_at(seed: int, place: int) -> int:
    """The first prompt keeps the seed, so it samples as in transformers. Each later one gets an unrelated seed."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {place}".encode(), digest_size=7).digest()) if place else seed


def seed_of_call(settings: Settings) -> int:
    """Without a seed of its own, a call that samples draws one from torch's generator."""
    if not settings.config.do_sample:
        return 0
    return fresh_seed() if settings.seed is None else settings.seed


class Requests:
    """All are read and checked at once, so that a bad one is refused before any work is done."""

    def __init__(self, requests: Iterable[Request], settings: Settings, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self.capacity = Capacity()
        self.digest = hashlib.sha256()
        """Of all the prompts' tokens."""
        # SQLite keeps a database without a name in a small cache, and the rest in a file that has no name either.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE requests (ids BLOB, new_tokens INTEGER, is_chat INTEGER)")
        try:
            for request in requests:
                self._add(request)
        except sqlite3.OperationalError as error:
            raise ShardwiseError(
                f"The prompts' tokens cannot be stored in a temporary file: {first_line(error)}.\n"
                "Free some space, or set TMPDIR to a folder that has room."
            ) from error

    def _add(self, request: Request) -> None:
        ids = array("i", request.prompt).tobytes()
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?)", [ids, request.new_tokens, request.is_chat])
        self.digest.update(len(ids).to_bytes(8) + ids)
        self.capacity += Capacity.of(request)

    def numbered(self, first: int = 0) -> Iterator[tuple[int, Request]]:
        """Yields them in order from this index on, each with a seed mixed from the call's and its place."""
        rows = self._database.execute("SELECT * FROM requests WHERE rowid > ? ORDER BY rowid", [first])
        for index, (ids, new_tokens, is_chat) in enumerate(rows, first):
            prompt = array("i", ids).tolist()
            yield index, Request(prompt, new_tokens, self._settings, seed_at(self._seed, index), is_chat=bool(is_chat))

    def close(self) -> None:
        self._database.close()
