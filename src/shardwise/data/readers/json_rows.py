"""Rows from JSON Lines or a JSON array, whatever the file is called, without holding it in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Row, too_large
from shardwise.data.readers.text_files import bounded_lines, open_text
from shardwise.errors import ShardwiseError

_CHUNK = 1 << 16
_BETWEEN = re.compile(r"[\s,]*")


def json_rows(path: Path, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as stream:
        beginning = stream.read(_CHUNK).lstrip()
        stream.seek(0)
        first_line, _, rest = beginning.partition("\n")
        lists_on_lines = first_line.rstrip().endswith("]") and rest.lstrip().startswith("[")
        if first_line.startswith("[") and not lists_on_lines:
            yield from _values(stream, path, in_array=True)
        elif first_line.rstrip().endswith(("{", "[", ",")) and rest[:1] != "{":  # objects laid out over lines
            yield from _values(stream, path, in_array=False)
        else:
            yield from _lines(stream, path)


def _lines(stream: IO[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(stream, path), 1):
        if line := line.lstrip("\N{BYTE ORDER MARK}").strip():  # files that were joined keep their marks
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = BadRow(f"it is not valid JSON ({getattr(error, 'msg', error)})")
            yield Row(f"{path}, line {number}", value)


def _values(stream: IO[str], path: Path, *, in_array: bool) -> Iterator[Row]:
    """Values one after another, read through a window that grows only to hold one of them."""
    decoder = json.JSONDecoder()
    text = stream.read(_CHUNK)
    at = text.index("[") + 1 if in_array else 0
    line, counted = 1, 0
    while True:
        at += len(_BETWEEN.match(text, at)[0])  # type: ignore[index]
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text[at : at + 1] == "]":
            at, in_array = at + 1, False
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise ShardwiseError(f"{path}, line {line}: the JSON is nested too deeply. Correct it.") from None
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            more = stream.read(max(_CHUNK, len(text) - at)) if cut_short else ""
            if more and len(text) - at > ROW_LIMIT:
                raise too_large(f"{path}, line {line}") from None
            if more:
                text, at, counted = text[at:] + more, 0, 0
            elif at == len(text) and not in_array:
                return
            else:
                line += text.count("\n", at, error.pos)
                raise ShardwiseError(
                    f"{path}, line {line}: it is not valid JSON ({error.msg}).\n"
                    "Correct it. Bad rows can be skipped only in JSON Lines."
                ) from None
        else:
            if at - counted > ROW_LIMIT:
                raise too_large(f"{path}, line {line}")
            yield Row(f"{path}, line {line}", value)
