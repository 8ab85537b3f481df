"""Recognises what a row is by its keys, and turns it into a record."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from shardwise.data.readers.rows import ROW_LIMIT, BadRow, Message
from shardwise.errors import ShardwiseError, did_you_mean, some_of
from shardwise.examples import IGNORED, Example


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]


Record = Text | Pair | Chat | Example

# Each form's required keys and optional ones. The first that a row has in full is taken.
_FORMS = {
    "tokens": (("input_ids",), ("labels", "attention_mask")),
    "messages": (("messages",), ("system",)),
    "message": (("message_id", "text", "role"), ("parent_id",)),
    "alpaca": (("instruction", "output"), ("input", "system", "history")),
    "pair": (("prompt", "completion"), ("system",)),
    "tree": (("message_tree_id", "prompt"), ()),
    "dialogue": (("text", "labels"), ("episode_done",)),
    "text": (("text",), ()),
}
_KEYS = {key for required, optional in _FORMS.values() for key in required + optional}
_SYNONYMS = {
    "conversations": ("messages",),
    "conversation": ("messages",),
    "response": ("output", "completion"),
    "context": ("input",),
    "system_prompt": ("system",),
}
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}


def _plain(key: object) -> str:
    return str(key).strip().lower()


class Recogniser:
    """`columns` maps roles, such as `prompt`, to the user's column names. They then decide the form."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        for role in columns:
            if role not in _KEYS:
                raise ShardwiseError(
                    f"--columns cannot map '{role}'.{did_you_mean(role, _KEYS)} It maps: {', '.join(sorted(_KEYS))}."
                )
        self._columns = {role: _plain(column) for role, column in columns.items()}
        self._seen: dict[tuple[Any, ...], tuple[str, dict[str, Any]]] = {}

    def knows(self, column: str) -> bool:
        return _plain(column) in (*_KEYS, *_SYNONYMS, *self._columns.values())

    def recognise(self, value: Any) -> tuple[str, dict[str, Any]]:
        """The form's name, and the row under our names for its keys."""
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, str | list):
            value = {"text" if isinstance(value, str) else "messages": value}
        if not isinstance(value, Mapping):
            raise BadRow(f"{value!r:.40} is not an object with named fields")
        keys = tuple(key for key, item in value.items() if item is not None)
        if keys not in self._seen:
            if len(self._seen) > 1000:
                self._seen.clear()
            self._seen[keys] = self._match(keys)
        form, names = self._seen[keys]
        return form, {name: value[key] for name, key in names.items()}

    def accepts(self, value: Any) -> bool:
        try:
            return bool(self.recognise(value))
        except BadRow:
            return False

    def _match(self, keys: Sequence[Any]) -> tuple[str, dict[str, Any]]:
        present = {_plain(key): key for key in keys}
        if absent := [column for column in self._columns.values() if column not in present]:
            raise BadRow(f"it has no column {absent[0]}, only {some_of(keys, 8)}")
        names = {role: present[word] for word, roles in _SYNONYMS.items() if word in present for role in roles}
        names |= present | {role: present[column] for role, column in self._columns.items()}
        strange = [key for key in present if not self.knows(key)]
        forms = {form: parts for form, parts in _FORMS.items() if self._columns.keys() <= {*parts[0], *parts[1]}}
        for form, (required, optional) in forms.items():
            if self._columns.keys() == {"text"} and form != "text":
                continue
            lacking = [key for key in required + optional if key not in names]
            near = ((key, word) for key in lacking for word in get_close_matches(key, strange, 1, 0.8))
            slips = {key: word for key, word in near if abs(len(key) - len(word)) < 2}
            if all(key in names or key in slips for key in required):
                if slips and form != "dialogue":  # `label` is a common column beside `text`
                    key, slip = next(iter(slips.items()))
                    raise BadRow(
                        f"it has the key '{slip}'. Did you mean {key}? Rename it, or use --columns {key}={slip}"
                    )
                if all(key in names for key in required):
                    return form, names
        raise BadRow(
            f"its keys ({some_of(keys, 8)}) make no known form, such as text, prompt and completion, instruction "
            "and output, or messages. Map them, as in --columns prompt=question,completion=answer"
        )


def record_of(form: str, row: Mapping[str, Any]) -> Record:
    """For the forms in which one row is one record."""
    if form == "text":
        if isinstance(row["text"], list):
            raise BadRow("its text is a list. Give each text a row of its own")
        return Text(_text(row["text"], "text"))
    if form == "tokens":
        return _tokens(row)
    system = [Message("system", _text(row["system"], "system"), False)] if row.get("system") else []
    if form == "messages":
        return Chat(system + _messages(row["messages"]))
    if form == "alpaca":
        question = "\n\n".join(_text(row[key], key) for key in ("instruction", "input") if row.get(key, "") != "")
        turns = [*_list(row.get("history") or [], "history"), (question, row["output"])]
        if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
            raise BadRow("its history is not a list of [question, answer] pairs")
        sides = (("user", False), ("assistant", True))
        return Chat(
            system
            + [
                Message(role, _text(said, role), reply)
                for turn in turns
                for (role, reply), said in zip(sides, turn, strict=True)
            ]
        )
    prompt, completion = row["prompt"], row["completion"]
    if not (system or isinstance(prompt, list) or isinstance(completion, list)):
        return Pair(_text(prompt, "prompt"), _text(completion, "completion"))
    context = _messages(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}])
    replies = _messages(completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}])
    return Chat([*system, *(Message(each.role, each.content, False) for each in context), *replies])


def _text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping | str) for part in value):
        parts = [part if isinstance(part, str) else part.get("text") for part in value]
        if not all(isinstance(part, str) for part in parts):
            raise BadRow(f"its {name} has a part that is not text, such as an image")
        value = "".join(map(str, parts))
    elif type(value) in (int, float) and value == value:
        value = str(value)
    if not isinstance(value, str):
        raise BadRow(f"its {name} is {value!r:.40}, not text")
    if len(value) > ROW_LIMIT:
        raise BadRow(f"its {name} has over {ROW_LIMIT:,} characters, which is the limit")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"its {name} holds {value[error.start]!r}, which is half of a character") from None
    return value


def parsed(value: Any, name: str) -> Any:
    """A list or object, which a table can hold only as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"its {name} is text, and not JSON") from None


def _list(value: Any, name: str) -> list[Any]:
    value = parsed(value, name)
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise BadRow(f"its {name} is not a list")
    return list(value)


def _messages(value: Any) -> list[Message]:
    return [message_of(item) for item in _list(value, "conversation")]


def message_of(item: Any) -> Message:
    if not isinstance(item, Mapping):
        raise BadRow(f"the message {item!r:.40} has no role and content")
    fields = {_plain(key): value for key, value in item.items() if value is not None}
    role = fields.get("role", fields.get("from"))
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    if fields.get("tool_calls"):
        raise BadRow("a message has tool calls, which are not supported")
    if role is None or content is None:
        raise BadRow(f"a message needs a role and content, and has {some_of(fields, 6) or 'nothing'}")
    if _plain(role) not in _ROLES:
        raise BadRow(f"the role '{role}' is unknown; use system, user or assistant")
    role = _ROLES[_plain(role)]
    return Message(role, _text(content, "message"), role == "assistant" and fields.get("weight") != 0)


def _tokens(row: Mapping[str, Any]) -> Example:
    ids = _list(row["input_ids"], "input_ids")
    labels = _list(row["labels"], "labels") if "labels" in row else ids
    mask = _list(row["attention_mask"], "attention_mask") if "attention_mask" in row else [1] * len(ids)
    if len(mask) != len(ids) or not all(type(token) is int for token in (*ids, *labels)):
        raise BadRow("its input_ids, labels and attention_mask are not matching lists of whole numbers")
    if min(ids, default=0) < 0 or any(label < 0 and label != IGNORED for label in labels):
        raise BadRow(f"it has a negative token id; only labels may be {IGNORED}")
    return PaddedExample(ids, labels, mask) if not all(mask) else Example(ids, labels)


@dataclass(frozen=True)
class PaddedExample(Example):
    mask: Sequence[int]
