"""Opens users' text files."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Row, too_large
from shardwise.errors import ShardwiseError, explaining

_HIGH_BYTES = re.compile("[\x00-\x08\x0e-\x1a]")  # what UTF-16 has beside each letter of most alphabets


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Line ends become \\n and `.gz` is unpacked. The default encoding gives way to a byte-order mark."""
    if path.exists() and not path.is_file():  # files are read more than once, and a pipe cannot be
        raise ShardwiseError(f"{path} is a folder or a pipe, not a file. Save the text to a file, and give that.")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    remedy = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16-le."
    with (
        explaining(f"{path} cannot be read", "Check the path and the file.", OSError, EOFError, zlib.error),
        explaining(f"{path} is not {encoding} text", remedy, UnicodeError),
    ):
        if codecs.lookup(encoding).name == "utf-8":
            with opener(path, "rb") as raw:
                encoding = "utf-16" if raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        with opener(path, "rt", encoding=encoding) as stream:
            if is_wide_text(stream.read(4096)):
                raise UnicodeError("it is full of NUL or other control characters, as UTF-16 is")
            stream.seek(0)
            yield stream


def is_wide_text(beginning: str) -> bool:
    """UTF-16 without a byte-order mark is often valid UTF-8, in which every other character is NUL."""
    return 20 * len(_HIGH_BYTES.findall(beginning)) > len(beginning)


def bounded_lines(stream: IO[str], path: Path | str) -> Iterator[str]:
    """Yields lines, and refuses one past the limit before more of it is read."""
    for number, line in enumerate(iter(lambda: stream.readline(ROW_LIMIT + 1), ""), 1):
        if len(line) > ROW_LIMIT:
            raise too_large(f"{path}, line {number}")
        yield line


def line_rows(path: Path, encoding: str, parse: Callable[[str], object]) -> Iterator[Row]:
    """Makes a row of each line that is not blank. Files that were joined have byte-order marks inside them."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(bounded_lines(stream, path), 1):
            if (line := line.lstrip("\N{BYTE ORDER MARK}")).strip():
                try:
                    value = parse(line.removesuffix("\n"))
                except BadRow as error:
                    value = error
                yield Row(f"{path}, line {number}", value)
