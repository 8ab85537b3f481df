"""Writes files and folders so that they appear whole or not at all, and keeps a second writer out."""

import fcntl
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwise.errors import ShardwiseError, explaining

logger = logging.getLogger(__name__)


@contextmanager
def writing(what: Path) -> Iterator[None]:
    with explaining(f"{what} cannot be written", "Free some space or correct the permissions, and run again.", OSError):
        yield


def lock(descriptor: int, refusal: str) -> None:
    """Locks an open file or folder until it is closed, and raises `refusal` if another writer has the lock.

    No lock file is made, so a process that is killed leaves nothing behind.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ShardwiseError(refusal) from None
    except OSError:
        logger.debug("This file system has no locks.")


@contextmanager
def locked_folder(folder: Path, refusal: str) -> Iterator[None]:
    with writing(folder):
        descriptor = os.open(folder, os.O_RDONLY | os.O_NONBLOCK)
    try:
        lock(descriptor, refusal)
        yield
    finally:
        os.close(descriptor)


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


@contextmanager
def new_file(final: Path) -> Iterator[Path]:
    """Gives a file to fill, which then takes the final name, replacing whatever has it."""
    partial = final.with_name(f".{final.name}.partial")
    with writing(final), partial.open("ab") as held:
        lock(held.fileno(), f"Another process is writing {final}. Stop it, or name another.")
        try:
            yield partial
            sync(partial)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)


def write_text(final: Path, text: str) -> None:
    with new_file(final) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # a file's name may not be UTF-8


def remove(path: Path) -> None:
    """A folder loses its name first, so that a kill cannot leave half of it looking real.

    NFS keeps a file that any process has open, and with it the folder. What stays is left for `clear_leftovers`.
    """
    if path.is_dir() and not path.is_symlink():
        doomed = path.rename(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.removed"))
        shutil.rmtree(doomed, ignore_errors=True)
        if os.path.lexists(doomed):
            logger.warning("Some of %s cannot be deleted yet, and still takes space as %s.", path, doomed.name)
    else:
        path.unlink(missing_ok=True)


def clear_leftovers(folder: Path, pattern: str) -> None:
    """Removes what a kill left of the writes and removals above, for the names that match."""
    for path in (*folder.glob(f".{pattern}.partial"), *folder.glob(f".{pattern}.*removed")):
        with suppress(OSError):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() and not path.is_symlink() else path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
