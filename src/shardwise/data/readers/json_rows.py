"""Rows from JSON Lines or a JSON array, whatever the file is called, without holding it in memory."""

import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from shardwise.data.readers.json_values import decode, end_of_value, loads
from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Row, too_large
from shardwise.data.readers.text_files import line_rows, open_text
from shardwise.data.remarks import Remarks
from shardwise.errors import ShardwiseError

_CHUNK = 1 << 16
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_KEY = re.compile(r'"([^"\n]{1,60})"\s*:')
# The start of an object around the rows, up to their array, which may follow keys with simple values.
_WRAPPER = re.compile(r'\s*\{[^\[\]{}]*:\s*(?=\[\s*(?:"|\[?\s*\{\s*"))')


def json_rows(path: Path, encoding: str, known: Callable[[str], bool], remarks: Remarks) -> Iterator[Row]:
    with open_text(path, encoding) as stream:
        beginning = stream.read(_CHUNK)
        wrapper = _WRAPPER.match(beginning)
        if wrapper and not has_known_key(wrapper[0], known) and _is_too_large(beginning + stream.read(ROW_LIMIT)):
            yield from _wrapped_values(stream, path, wrapper[0], known, remarks)
            return
        first_line, line_end, rest = beginning.lstrip().partition("\n")
        lists_on_lines = first_line.rstrip().endswith("]") and rest.lstrip().startswith("[")
        is_array = first_line.startswith("[") and not lists_on_lines
        is_indented = bool(line_end) and first_line.rstrip().endswith(("{", "[", ",")) and rest[:1] != "{"
        yield from _values(stream, path, is_array) if is_array or is_indented else line_rows(path, encoding, loads)


def unwrapped(rows: Iterable[Row], known: Callable[[str], bool], remarks: Remarks) -> Iterator[Row]:
    """Some files are one object, such as `{"data": [...]}`, around their rows."""
    for row in rows:
        is_wrapper = isinstance(row.value, Mapping) and not any(map(known, row.value))
        lists = [key for key, value in row.value.items() if isinstance(value, list)] if is_wrapper else []
        inner = row.value[lists[0]] if len(lists) == 1 else []
        # A list of strings beside other keys is more likely one row's tags, and a list of messages is one chat.
        are_rows = inner and isinstance(inner[0], Mapping) and any(map(known, inner[0].keys() - {"role"}))
        if are_rows or (inner and isinstance(inner[0], str | list) and len(row.value) == 1):
            remarks.unused(row.value.items(), besides=lists)
            yield from (Row(f"{row.where}, item {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield row


def has_known_key(text: str, known: Callable[[str], bool]) -> bool:
    """Looks through JSON text that may be cut short, and so cannot be parsed."""
    return any(map(known, _KEY.findall(text)))


def _is_too_large(text: str) -> bool:
    """Says whether the first value is past the limits on one row."""
    try:
        return (end_of_value(text, 0) or len(text)) > ROW_LIMIT
    except BadRow:
        return True


def _wrapped_values(
    stream: IO[str], path: Path, opening: str, known: Callable[[str], bool], remarks: Remarks
) -> Iterator[Row]:
    """Yields the rows inside an object that is too large to be parsed whole."""
    rest = yield from _values(stream, path, in_array=True, opening=opening)
    try:
        others = loads(f"{opening}[]{rest}{stream.read(ROW_LIMIT)}")
    except BadRow:
        raise ShardwiseError(f"{path}: the object around its array of rows is not valid JSON. Correct it.") from None
    if any(map(known, others)) or any(isinstance(value, list) and value for value in others.values()):
        raise too_large(f"{path}, line 1")  # it was one row after all, or there are several arrays
    remarks.unused(others.items())


def _values(stream: IO[str], path: Path, in_array: bool, opening: str = "") -> Generator[Row, None, str]:
    """Yields values one after another, read through a window that grows only to hold one of them.

    After the `opening` of an object around the array, it stops at the array's end, and returns what it read past that.
    """
    stream.seek(0)
    line, counted = 1 + stream.read(len(opening)).count("\n"), 0
    text = stream.read(_CHUNK)
    at = text.index("[") + 1 if in_array else 0
    while True:
        at += len(_BETWEEN.match(text, at)[0])  # type: ignore[index]
        line, counted = line + text.count("\n", counted, at), at
        if in_array and text[at : at + 1] == "]":
            if opening:
                return text[at + 1 :]
            at, in_array = at + 1, False
            continue
        try:
            value, at = decode(text, at)
        except BadRow as error:
            raise ShardwiseError(f"{path}, line {line}: {error}. Correct the row.") from None
        except json.JSONDecodeError as error:
            held = len(text) - at
            cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            more = stream.read(max(_CHUNK, min(held, ROW_LIMIT - held))) if cut_short else ""
            if more and held > ROW_LIMIT:
                raise too_large(f"{path}, line {line}") from None
            if more:
                text, at, counted = text[at:] + more, 0, 0
            elif at == len(text) and not in_array:
                return ""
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
