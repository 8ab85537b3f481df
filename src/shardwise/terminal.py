"""The one way out to the terminal. Control characters are spelt out, and a stream that fails does no harm."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Any, TextIO, cast

import rich.console
from rich.segment import Segment

from shardwise.errors import ShardwiseError, first_line, printable

# tqdm draws the libraries' progress bars. It begins each with a carriage return, and moves up in a write of its own.
_BAR_MOVES = re.compile(r"\r|(\x1b\[A)+\Z")


class ReaderLeft(Exception):
    """The program that reads standard output, such as `head`, has all that it wants."""


class _GuardedStream:
    """After an error, the stream writes to the null device, and `on_error` decides what that means."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None], spell: Callable[[str], str]) -> None:
        self._stream, self._on_error, self._spell = stream, on_error, spell

    @property
    def rich_proxied_file(self) -> "_GuardedStream":
        """rich's consoles write to this instead, so their colours work. Ours spell out their text themselves."""
        return _GuardedStream(self._stream, self._on_error, str)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"  # the locale's may lack a character
        with self._guard():
            self._stream.write(self._spell(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError), open(os.devnull, "w") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())  # or Python's own flush at exit fails again
            self._on_error(error)


def _results_lost(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):
        raise ReaderLeft from None
    raise ShardwiseError(
        f"Standard output cannot be written: {first_line(error)}.\nFree some space, or send it somewhere else."
    ) from error


def _printable_but_for_bars(text: str) -> str:
    moves = _BAR_MOVES.match(text)
    return moves[0] + printable(text[moves.end() :]) if moves else printable(text)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Whatever is printed inside this block is safe for a terminal. Results in a file or a pipe keep their true text.

    Work goes on without standard error, which has only notes. Without standard output, it stops.
    """
    results = _GuardedStream(sys.stdout, _results_lost, printable if sys.stdout.isatty() else str)
    notes = _GuardedStream(sys.stderr, lambda error: None, _printable_but_for_bars)
    with redirect_stdout(cast(TextIO, results)), redirect_stderr(cast(TextIO, notes)):
        yield


class PrintableNotes(logging.Handler):
    """As our first handler, it spells out a note for the handlers of a caller, whose streams are its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if (shown := printable(record.getMessage())) != record.getMessage():
            record.msg, record.args = shown, ()
        fallback = logging.lastResort  # which logging itself uses only if there is no handler at all
        if fallback and record.levelno >= fallback.level and not caller_handles_notes():
            fallback.handle(record)


def caller_handles_notes() -> bool:
    package = logging.getLogger("shardwise")
    handlers = package.handlers + logging.root.handlers if package.propagate else package.handlers
    return not all(isinstance(handler, PrintableNotes) for handler in handlers)


@contextmanager
def showing_notes(level: int, *handlers: logging.Handler) -> Iterator[None]:
    """Inside this block, our logger has this level, and these handlers beside its own."""
    package = logging.getLogger("shardwise")
    with ExitStack() as restore:
        restore.callback(package.setLevel, package.level)
        package.setLevel(level)
        for handler in handlers:
            package.addHandler(handler)
            restore.callback(package.removeHandler, handler)
        yield


def open_closed_streams() -> None:
    """A stream that was closed at the start, as by `2>&-`, becomes the null device.

    Otherwise the next file to be opened would take its descriptor, and libraries would print into that file.
    """
    sys.stdin = sys.stdin or _null_stream(0, "r")
    sys.stdout = sys.stdout or _null_stream(1, "w")
    sys.stderr = sys.stderr or _null_stream(2, "w")


def _null_stream(descriptor: int, mode: str) -> Any:
    if (null := os.open(os.devnull, os.O_RDWR)) == descriptor:
        os.set_inheritable(null, True)
    return os.fdopen(null, mode)


class Console(rich.console.Console):
    """Writes escape codes for its own styles, and spells out those in the text. It reads no markup."""

    def __init__(self, stream: IO[str] | None = None) -> None:
        """Without a `stream`, it writes to whatever standard error is at the time."""
        super().__init__(file=stream, stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render(
        self, renderable: rich.console.RenderableType, options: rich.console.ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(printable(segment.text), segment.style)
