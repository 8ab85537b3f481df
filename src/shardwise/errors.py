"""Errors that a user can mend."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from importlib import import_module
from types import ModuleType

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, which could drive a terminal, and the undecodable bytes of a file name."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


class ShardwiseError(Exception):
    """Signals bad input, or a job that does not fit. The message gives the cause and the remedy."""

    fixes: tuple[str, ...] = ()
    """Holds flags, any one set of which would make the same command work."""

    def __str__(self) -> str:
        return printable(super().__str__())


def some_of(names: Iterable[object], most: int = 3) -> str:
    """Returns the first few names, and how many more there are."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known word of which this is a misspelling, or nothing."""
    spellings = {_bare(each): each for each in known}
    nearest = get_close_matches(_bare(word), spellings, n=3, cutoff=0.7)
    return next((f" Did you mean {spellings[each]}?" for each in nearest if _is_slip(_bare(word), each)), "")


def _bare(word: str) -> str:
    return word[:200].lower().lstrip("-").replace("-", "_")


def _is_slip(word: str, meant: str) -> bool:
    """A slip is a wrong letter (two in a long word), or a short part added or left out. A shared part is no slip."""
    matcher = SequenceMatcher(None, word, meant)
    same = sum(block.size for block in matcher.get_matching_blocks())
    shorter, longer = sorted((len(word), len(meant)))
    return longer - same <= 1 + (longer >= 12) or (same == shorter and matcher.ratio() > 0.8)


def first_line(error: BaseException) -> str:
    """Returns the gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


@contextmanager
def explaining(problem: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Reports an error of these kinds as ours, with its gist between the problem and the remedy."""
    try:
        yield
    except kinds as error:
        raise ShardwiseError(f"{problem}: {first_line(error):.400}.\n{remedy}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    remedy = f"Install shardwise's '{extra}' extra: run pip install \".[{extra}]\" in its folder."
    with explaining(f"This needs {module}, which cannot be imported", remedy, ImportError):
        return import_module(module)


class ReportedError(RuntimeError):
    """Another process failed. The message says which and why, so a traceback here would add nothing."""

    def __str__(self) -> str:
        return printable(super().__str__())
