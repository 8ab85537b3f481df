"""Opens users' text files."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shardwise.errors import ShardwiseError, first_line

_CHUNK = 1 << 16


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Line ends become \\n, a byte-order mark is dropped, and `.gz` is unpacked."""
    codec = "utf-8-sig" if encoding.lower().replace("-", "") == "utf8" else encoding
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=codec) as stream:
            yield stream
    except UnicodeError as error:
        raise ShardwiseError(
            f"{path} is not {encoding} text ({first_line(error)}).\n"
            "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise ShardwiseError(
            f"{path} cannot be read: {first_line(error)}.\nCheck the path and the file."
        ) from error


def read_chunks(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    with open_text(path, encoding) as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk
