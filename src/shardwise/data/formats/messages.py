"""Reads the values inside a row: texts, lists and chat messages."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from shardwise.data.readers.json_values import Number, loads
from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Message
from shardwise.data.remarks import Remarks, plain
from shardwise.data.tokenizing import half_character
from shardwise.errors import some_of

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
REJECTED = "label: false"


def text_of(value: Any, name: str, remarks: Remarks) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping | str) for part in value):
        parts = [part if isinstance(part, str) else part.get("text") for part in value]
        if not all(isinstance(part, str) for part in parts):
            raise BadRow(f"its {name} has a part that is not text, such as an image")
        others = (item for part in value if isinstance(part, Mapping) for item in part.items())
        remarks.unused((item for item in others if item[0] not in ("type", "text")), "a text part's ")
        value = "".join(map(str, parts))
    elif isinstance(value, Number) and value == value:
        remarks.corrections.add("numbers are kept as typed")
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


def parsed(value: Any, name: str) -> Any:
    """A list or object, which a table can hold only as JSON text."""
    try:
        return loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise BadRow(f"its {name} is text, and not JSON") from None


def list_of(value: Any, name: str) -> list[Any]:
    value = parsed(value, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise BadRow(f"its {name} is not a list")
    return list(value)


def truth_of(value: Any) -> bool | None:
    """True or false, also as the words that a table holds. None for anything else, such as a class number."""
    return None if isinstance(value, list | Mapping) else {"true": True, "false": False}.get(plain(value))


def messages_of(value: Any, remarks: Remarks, *, to_learn: bool = True) -> list[Message]:
    return [message_of(item, remarks, to_learn=to_learn) for item in list_of(value, "conversation")]


def message_of(item: Any, remarks: Remarks, *, to_learn: bool = True, read_elsewhere: Collection[str] = ()) -> Message:
    """Unless `to_learn`, the message is context, and gets no loss whatever its role."""
    if not isinstance(item, Mapping):
        raise BadRow(f"the message {item!r:.40} has no role and content")
    keys = {plain(key): key for key, value in item.items() if value is not None}
    fields = {name: item[key] for name, key in keys.items()}
    role_key = next((name for name in ("role", "from") if name in fields), None)
    content_key = next((name for name in ("content", "value", "text") if name in fields), None)
    if fields.get("tool_calls") or (content_key is None and fields.get("function_call")):
        raise BadRow("a message has tool calls, which are not supported")
    if role_key is None or content_key is None:
        raise BadRow(f"a message needs a role and content, and has {some_of(fields, 6) or 'nothing'}")
    if (given := plain(fields[role_key])) in _TOOL_ROLES:
        raise BadRow(f"a message has the role '{given}', and tool calls and their results are not supported")
    if given not in _ROLES:
        raise BadRow(f"the role {str(fields[role_key])[:60]!r} is unknown; use system, user or assistant")
    role, used = _ROLES[given], [role_key, content_key, *read_elsewhere]
    supervised = to_learn and role == "assistant"
    if to_learn and fields.get("weight") in ((0, 1) if supervised else (0,)):
        used.append("weight")
        supervised = supervised and fields["weight"] == 1
    if supervised and (wanted := truth_of(fields.get("label"))) is not None:
        used.append("label")
        if not (supervised := wanted):
            remarks.rejected_replies += 1
            remarks.corrections.add(f"replies with {REJECTED} are left out")
    if len(item) > 2:
        used_keys = [keys[name] for name in used if name in keys]
        remarks.unused((pair for pair in item.items() if pair[0] not in used_keys), "a message's ")
    return Message(role, text_of(fields[content_key], "message", remarks), supervised)
