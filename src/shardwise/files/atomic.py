"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwise.errors import ShardwiseError, first_line


@contextmanager
def writing(what: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwiseError(
            f"{what} cannot be written: {first_line(error)}.\n"
            "Free some space or correct the permissions, and run again."
        ) from error


@contextmanager
def new_folder(final: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then takes the final name, replacing whatever has it."""
    partial = final.with_name(f".{final.name}.partial")
    with writing(final):
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            yield partial
            for path in (*partial.rglob("*"), partial):
                sync(path)
            remove(final)
            partial.rename(final)
            sync(final.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def write_text(final: Path, text: str) -> None:
    partial = final.with_name(f".{final.name}.partial")
    with writing(final):
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # a file's name may not be UTF-8
        sync(partial)
        partial.replace(final)


def remove(path: Path) -> None:
    """A folder loses its name first, so that a kill cannot leave half of it looking real."""
    if path.is_dir() and not path.is_symlink():
        doomed = path.with_name(f".{path.name}.removed")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))
    else:
        path.unlink(missing_ok=True)


def clear_leftovers(folder: Path, pattern: str) -> None:
    """Removes what a kill left of the writes and removals above, for the names that match."""
    for path in (*folder.glob(f".{pattern}.partial"), *folder.glob(f".{pattern}.removed")):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
