"""The folder that an export fills. One that was killed can be run again, and nothing of the user's is removed.

The files are staged inside the folder, because it may be a mount point, which cannot be replaced. They are then moved
up one by one, with config.json last, after their names have been written down.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.machine import atomic

_STAGED = ".shardwise-export"
_MOVING = ".shardwise-export-files"


def check_free(folder: Path) -> None:
    """Refuses a folder that `filling` would refuse, and changes nothing."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if nearest == folder:
        with _locked(folder):
            _leftovers(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ShardwiseError(f"{folder} cannot be written, as {nearest} is not a writable folder. Name another.")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Gives a folder to write to, whose files then move into this one."""
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            for path in _leftovers(folder):
                atomic.remove(path)
            with atomic.new_folder(folder / _STAGED) as partial:
                yield partial
            names = sorted(os.listdir(folder / _STAGED), key=lambda name: name == "config.json")  # noqa: PTH208
            atomic.write_text(folder / _MOVING, "\n".join(names))
            for name in names:
                (folder / _STAGED / name).rename(folder / name)
            (folder / _STAGED).rmdir()
            (folder / _MOVING).unlink()


def _leftovers(folder: Path) -> list[Path]:
    """All that the folder holds, if it is all from an export that did not finish. The list of names comes last."""
    if folder.is_dir():
        moved = (folder / _MOVING).read_text().splitlines() if (folder / _MOVING).is_file() else []
        ours = set(moved) - {"config.json"}  # with that file in place, the model is whole
        paths = sorted(folder.iterdir(), key=lambda path: path.name == _MOVING)
        # `atomic` puts a dot before the name of what it is writing or removing, and an ending after it.
        if all(path.name in ours or path.name.startswith((_STAGED, f".{_STAGED}")) for path in paths):
            return paths
    raise ShardwiseError(f"{folder} is not an empty folder, and exporting would replace it. Name a new one.")


def _locked(folder: Path) -> AbstractContextManager[None]:
    """Keeps the files of an export in progress from being taken for leftovers."""
    return atomic.locked_folder(folder, f"Another export is writing to {folder}. Stop it, or name a new one.")
