"""Errors that a user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class ShardwiseError(Exception):
    """Bad input, or a job that does not fit. The message gives the cause and the remedy."""

    fixes: tuple[str, ...] = ()
    """Flags, any one set of which would make the same command work."""


def some_of(names: Iterable[object], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing when none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ShardwiseError(
            f"This needs {module}, which cannot be imported ({first_line(error)}).\n"
            f"Install shardwise's '{extra}' extra: run pip install \".[{extra}]\" in its folder."
        ) from error


class ReportedError(RuntimeError):
    """Another process failed. The message says which and why, so a traceback here would add nothing."""
