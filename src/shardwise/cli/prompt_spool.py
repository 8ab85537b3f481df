"""The prompts of `generate`, kept in a temporary file so that memory does not grow with their number."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from shardwise.data.prompt_files import PromptRow
from shardwise.machine.atomic import writing


class PromptSpool:
    """It is filled before the ranks start, since only this process has standard input. It has one reader at a time."""

    def __init__(self, prompts: Iterable[PromptRow], *, shared: bool) -> None:
        """The file has a name only if it is `shared` with other processes. Otherwise not even a kill leaves it."""
        self._count = 0
        with writing(Path(tempfile.gettempdir())):
            make = tempfile.NamedTemporaryFile if shared else tempfile.TemporaryFile
            self._file: IO[bytes] = make(prefix="shardwise-")
            for prompt in prompts:
                pickle.dump(prompt, self._file)
                self._count += 1
            self._file.flush()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[PromptRow]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self._file.name, "count": self._count}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._file, self._count = Path(state["name"]).open("rb"), state["count"]  # noqa: SIM115

    def close(self) -> None:
        self._file.close()
