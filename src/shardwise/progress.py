"""Progress on standard error: a bar on a terminal, and otherwise a plain line now and then."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_CONSOLE = Console(stderr=True)  # one for all bars, so that they can nest

Item = TypeVar("Item")
Advance = Callable[[int, str], None]
"""Takes how much more is done, and a remark to show beside it."""


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Silent unless the `shardwise` logger is at INFO, as it is on the command line."""
    if not (_CONSOLE.is_terminal and logger.isEnabledFor(logging.INFO)):
        yield _plain_lines(label, total, done)
        return
    remark = TextColumn("{task.fields[remark]}", markup=False)
    columns = (TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), remark)
    bar = Progress(*columns, console=_CONSOLE, transient=True, redirect_stdout=False, speed_estimate_period=600)
    with bar:
        task = bar.add_task(label, total=total, completed=done, remark="")
        yield lambda count, text: bar.update(task, advance=count, remark=text)


def tracked(label: str, items: Collection[Item]) -> Iterator[Item]:
    with progress(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1, "")


def _plain_lines(label: str, total: int | None, before: int) -> Advance:
    started = shown = time.monotonic()
    done = before

    def advance(count: int, remark: str) -> None:
        nonlocal done, shown
        done, now = done + count, time.monotonic()
        if now - shown >= _SECONDS_BETWEEN_LINES:
            state = f"{done}" if total is None else f"{done}/{total}"
            if total is not None and done > before:
                state += f", {timedelta(seconds=round((now - started) / (done - before) * (total - done)))} left"
            logger.info("%s", f"{label} {state}. {remark}".rstrip())
            shown = now

    return advance
