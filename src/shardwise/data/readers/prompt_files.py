"""Reads the prompts of `generate --input`."""

import io
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardwise.data.formats.forms import parsed
from shardwise.data.readers.containers import TextFile, read_file
from shardwise.data.readers.rows import BadRow, Row
from shardwise.data.readers.text_files import bounded_lines, open_text
from shardwise.data.tokens import Prompt
from shardwise.errors import ShardwiseError

_KEYS = ("prompt", "messages", "input_ids", "text")


def read_prompts(path: Path, encoding: str) -> list[Prompt]:
    if str(path) == "-":
        return _lines(io.TextIOWrapper(sys.stdin.buffer, encoding, errors="surrogateescape"))
    part = read_file(path, encoding, lambda column: column.lower() in _KEYS)
    if not isinstance(part, TextFile):
        return [_prompt(row) for row in part]
    with open_text(path, encoding) as stream:
        return _lines(bounded_lines(stream, path))


def _lines(lines: Iterable[str]) -> list[Prompt]:
    return [line.removesuffix("\n") for line in lines if line.strip()]


def _prompt(row: Row) -> Prompt:
    value: Any = row.value
    if isinstance(value, Mapping):
        fields = {str(key).strip().lower(): item for key, item in value.items() if item is not None}
        key = next((key for key in _KEYS if key in fields), "")
        try:
            value = parsed(fields[key], key) if key in ("messages", "input_ids") else fields.get(key)
        except BadRow as error:
            value = error
    if not isinstance(value, str | list):
        cause = value if isinstance(value, BadRow) else f"it has none of the keys {', '.join(_KEYS)}"
        raise ShardwiseError(f"{row.where}: {cause}.\nCorrect it, or put one prompt on each line of a .txt file.")
    return value
