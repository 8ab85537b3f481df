"""Progress on standard error: a bar on a terminal, and otherwise a plain line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardwise.terminal import Console, caller_handles_notes, showing_notes

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_CONSOLE = Console()  # one for all bars, so that they can nest

Item = TypeVar("Item")
Advance = Callable[[int, str], None]
"""Takes how much more is done, and a remark to show beside it."""


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Shows nothing unless the `shardwise` logger is at INFO, as it is on the command line."""
    if not (_CONSOLE.is_terminal and logger.isEnabledFor(logging.INFO)):
        yield _plain_lines(label, total, done)
        return
    remark = TextColumn("{task.fields[remark]}", markup=False)
    name = TextColumn("{task.description}", markup=False)
    bar = Progress(
        *(name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), remark),
        console=_CONSOLE,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,  # rich would obey the escape codes in what is printed meanwhile
        speed_estimate_period=600,
    )
    with bar:
        task = bar.add_task(label, total=total, completed=done, remark="")
        yield lambda count, text: bar.update(task, advance=count, remark=text)


def shown_in_notebook() -> AbstractContextManager[None]:
    """In a notebook, progress is printed inside this block, unless the user has chosen our logger's level."""
    package = logging.getLogger(__name__.partition(".")[0])
    if not _in_notebook() or package.level or package.isEnabledFor(logging.INFO):
        return nullcontext()
    handlers = [] if caller_handles_notes() else [logging.StreamHandler(sys.stdout)]
    return showing_notes(logging.INFO, *handlers)


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


def tracked(label: str, items: Iterable[Item], total: int | None = None) -> Iterator[Item]:
    with progress(label, len(items) if isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance(1, "")


def _plain_lines(label: str, total: int | None, before: int) -> Advance:
    started = shown = time.monotonic()
    done = before

    def advance(count: int, remark: str) -> None:
        nonlocal done, shown
        done, now = done + count, time.monotonic()
        if now - shown >= _SECONDS_BETWEEN_LINES or (done == total and _in_notebook()):
            state = f"{done}" if total is None else f"{done}/{total}"
            if total is not None and done > before:
                state += f", {timedelta(seconds=round((now - started) / (done - before) * (total - done)))} left"
            logger.info("%s", f"{label} {state}. {remark}".rstrip())
            shown = now

    return advance
