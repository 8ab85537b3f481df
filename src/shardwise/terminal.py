"""Standard output and standard error: text stays text, and a stream that fails does no harm."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from shardwise.errors import ShardwiseError, first_line, printable


class ReaderLeft(Exception):
    """The program that reads standard output, such as `head`, has all that it wants."""


def inert(text: str) -> str:
    """With control characters spelt out, if standard output is a terminal."""
    return printable(text) if sys.stdout.isatty() else text


class _GuardedStream:
    """After an error, the stream writes to the null device, and `on_error` decides what that means."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream, self._on_error = stream, on_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            try:
                self._stream.write(text)
            except UnicodeEncodeError:  # the locale's encoding lacks a character
                self._stream.write(text.encode(self._stream.encoding, "backslashreplace").decode(self._stream.encoding))
        return len(text)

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


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Work goes on without standard error, which has only notes. Without standard output, it stops."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(cast(TextIO, _GuardedStream(sys.stdout, _results_lost))))
        stack.enter_context(redirect_stderr(cast(TextIO, _GuardedStream(sys.stderr, lambda error: None))))
        yield


def open_closed_streams() -> None:
    """A stream that was closed at the start, as by `2>&-`, becomes the null device.

    Otherwise the next file to be opened would take its descriptor, and libraries would print into that file.
    """
    for descriptor, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        if getattr(sys, name) is None:
            if (null := os.open(os.devnull, os.O_RDWR)) == descriptor:
                os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, mode))
