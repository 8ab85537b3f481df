"""Reads the values inside a row: texts, lists and truth values."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.data.readers.json_values import Number, loads
from shardwise.data.readers.rows import ROW_LIMIT, BadRow
from shardwise.data.remarks import Remarks, is_empty, plain
from shardwise.data.tokenizing import half_character

_TEXT_TYPES = ("text", "input_text", "output_text")
OF_AN_API = ("type", "cache_control", "signature", "annotations", "citations", "logprobs", "refusal", "caller")
"""APIs add these keys to messages and their parts. They hold nothing for the model to read, and get no note."""
_MEDIA = re.compile(r"(image|img|audio|video)s?(_(path|file|bytes|base64)s?)?|pixel_values")
_MEDIA_PARTS = re.compile("image|audio|video")


def refuse_media(items: Iterable[tuple[Any, Any]], owner: str) -> None:
    """A model that learned the text without the images that it is about would learn to make things up."""
    for key, value in items:
        is_file = isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes)  # as `datasets` embeds one
        is_media = is_file or _MEDIA.fullmatch(plain(key))
        if is_media and not is_empty(value) and plain(value) not in ("[]", "false"):  # a table's cells
            raise BadRow(f"{owner} has {plain(key)}, and only text is read")


def text_of(value: Any, name: str, remarks: Remarks) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping | str) for part in value):
        value = "".join(_text_part(part, name, remarks) for part in value)
    elif isinstance(value, Number) and value == value:
        value = value.typed
    elif type(value) in (int, float) and value == value:
        value = str(value)
    if not isinstance(value, str):
        raise BadRow(f"its {name} is {value!r:.40}, not text")
    if len(value) > ROW_LIMIT:
        raise BadRow(f"its {name} has over {ROW_LIMIT:,} characters, which is the limit")
    if half := half_character(value):
        raise BadRow(f"its {name} holds {half!r}, which is half of a character")
    return value


def _text_part(part: Mapping[str, Any] | str, name: str, remarks: Remarks) -> str:
    if isinstance(part, str):
        return part
    kind = plain(part.get("type") or "text")
    key = "value" if kind in _TEXT_TYPES and part.get("text") is None else "text"
    if not isinstance(text := part.get(key), str) or _MEDIA_PARTS.search(kind):
        raise BadRow(f"its {name} has a part of the type {kind[:40]!r} that is not text, and only text is read")
    refuse_media(part.items(), f"a part of its {name}")
    remarks.unused(part.items(), "a text part's ", besides=(*OF_AN_API, key))
    return text


def parsed(value: Any, name: str) -> Any:
    """Returns a list or object, which a table can hold only as JSON text."""
    return loads(value, f"its {name}") if isinstance(value, str) else value


def list_of(value: Any, name: str) -> list[Any]:
    value = parsed(value, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise BadRow(f"its {name} is not a list")
    return list(value)


def truth_of(value: Any) -> bool | None:
    """Returns true or false, also as the words that a table holds. None for anything else, such as a class number."""
    return None if isinstance(value, list | Mapping) else {"true": True, "false": False}.get(plain(value))
