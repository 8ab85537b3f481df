"""Parses JSON within a bound on its size, keeping numbers as typed and repeated keys apart."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shardwise.data.readers.rows import BadRow

VALUE_LIMIT = 1_000_000
"""A row may have this many keys and values. Two characters of JSON can become 80 bytes of Python objects."""
_PARTS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([\[{])|([\]}])|([,:])')


class Number(float):
    """Marks a number that Python would print differently, such as 3.50."""

    __slots__ = ("typed",)
    typed: str


def _number(typed: str) -> float:
    if repr(value := float(typed)) == typed:
        return value
    number = Number(value)
    number.typed = typed
    return number


def as_mapping(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """The last of a repeated key counts. An earlier value gets another name, so it is reported as unused."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        mapping |= {f"{key} (repeated)": value for key, value in pairs if mapping[key] is not value}
    return mapping


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_number, object_pairs_hook=as_mapping)


def end_of_value(text: str, start: int) -> int | None:
    """Returns where the array or object at `start` ends, or None if the text ends first. It builds no objects."""
    depth = values = 0
    for part in _PARTS.finditer(text, start):
        depth += (part.lastindex == 1) - (part.lastindex == 2)
        values += part.lastindex in (1, 3)
        if depth <= 0:
            return part.end()
        if values > VALUE_LIMIT:
            raise BadRow(f"it holds over {VALUE_LIMIT:,} keys and values, which is the limit")
    return None


def decode(text: str, start: int) -> tuple[Any, int]:
    """Returns the value at `start`, and where it ends."""
    if len(text) - start > VALUE_LIMIT:
        end_of_value(text, start)
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadRow("its JSON is nested too deeply") from None
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python's limit on the digits of a whole number
        raise BadRow("it holds a number with too many digits") from None


def loads(text: str, subject: str = "it") -> Any:
    """Text that is not one JSON value makes a bad row, whose message names the `subject`."""
    try:
        value, end = decode(text := text.strip(), 0)
    except json.JSONDecodeError as error:
        raise BadRow(f"{subject} is not valid JSON ({error.msg})") from None
    if end < len(text):
        raise BadRow(f"{subject} is not valid JSON (more text follows its value)")
    return value
