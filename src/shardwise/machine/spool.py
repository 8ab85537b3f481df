"""Keeps values in a temporary file, so that memory does not grow with their number."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from shardwise.machine.atomic import writing
from shardwise.sizes import MIB

Value = TypeVar("Value")


class Spool(Generic[Value]):
    def __init__(self, values: Iterable[Value], *, shared: bool = False) -> None:
        """The file has a name only if it is `shared` with other processes. Otherwise not even a kill leaves it."""
        self._count = 0
        with writing(Path(tempfile.gettempdir())):
            self._file: IO[bytes] = (
                tempfile.NamedTemporaryFile(prefix="shardwise-") if shared else tempfile.SpooledTemporaryFile(MIB)  # noqa: SIM115
            )
            for value in values:
                pickle.dump(value, self._file)
                self._count += 1
            self._file.flush()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Value]:
        """Each reader keeps its own place."""
        place = 0
        for _ in range(self._count):
            self._file.seek(place)
            value, place = pickle.load(self._file), self._file.tell()
            yield value

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self._file.name, "count": self._count}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._file, self._count = Path(state["name"]).open("rb"), state["count"]  # noqa: SIM115

    def close(self) -> None:
        self._file.close()
