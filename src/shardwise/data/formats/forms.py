"""Recognises what a row is by its keys, and turns it into a record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from shardwise.data.formats.messages import list_of, messages_of, text_of
from shardwise.data.readers.rows import BadRow, Message
from shardwise.data.remarks import Remarks, plain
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
# A flat Open-Assistant message is also ranked and filtered by these.
OASST_KEYS = ("rank", "deleted", "review_result", "lang", "label")


class Recogniser:
    """`columns` maps roles, such as `prompt`, to the user's column names. They then decide the form."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        for role in columns:
            if role not in _KEYS:
                raise ShardwiseError(
                    f"--columns cannot map '{role}'.{did_you_mean(role, _KEYS)} It maps: {', '.join(sorted(_KEYS))}."
                )
        self._columns = {role: plain(column) for role, column in columns.items()}
        self._seen: dict[tuple[Any, ...], tuple[str, dict[str, Any], list[Any]]] = {}

    def knows(self, column: str) -> bool:
        return plain(column) in (*_KEYS, *_SYNONYMS, *self._columns.values())

    def recognise(self, value: Any) -> tuple[str, dict[str, Any], dict[Any, Any]]:
        """The form's name, what the form reads under our names for its keys, and the rest of the row."""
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
            form, names = self._match(keys)
            read = (*_FORMS[form][0], *_FORMS[form][1], *OASST_KEYS * (form == "message"))
            names = {name: key for name, key in names.items() if name in read}
            self._seen[keys] = form, names, [key for key in keys if key not in names.values()]
        form, names, others = self._seen[keys]
        return form, {name: value[key] for name, key in names.items()}, {key: value[key] for key in others}

    def accepts(self, value: Any) -> bool:
        try:
            return bool(self.recognise(value))
        except BadRow:
            return False

    def _match(self, keys: Sequence[Any]) -> tuple[str, dict[str, Any]]:
        present = {plain(key): key for key in keys}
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
        if "chosen" in present and "rejected" in present:
            raise BadRow(
                "it is a preference pair (chosen and rejected), and preference training is not supported. To learn "
                f"the chosen reply alone, use --columns {'completion' if 'prompt' in names else 'messages'}=chosen"
            )
        raise BadRow(
            f"its keys ({some_of(keys, 8)}) make no known form, such as text, prompt and completion, instruction "
            "and output, or messages. Map them, as in --columns prompt=question,completion=answer"
        )


def record_of(form: str, row: Mapping[str, Any], remarks: Remarks) -> Record:
    """For the forms in which one row is one record."""
    if form == "text":
        if isinstance(row["text"], list):
            raise BadRow("its text is a list. Give each text a row of its own")
        return Text(text_of(row["text"], "text", remarks))
    if form == "tokens":
        return _tokens(row)
    system = [Message("system", text_of(row["system"], "system", remarks), False)] if row.get("system") else []
    if form == "messages":
        return Chat(system + messages_of(row["messages"], remarks))
    if form == "alpaca":
        return Chat(system + _alpaca(row, remarks))
    prompt, completion = row["prompt"], row["completion"]
    if not (system or isinstance(prompt, list) or isinstance(completion, list)):
        return Pair(text_of(prompt, "prompt", remarks), text_of(completion, "completion", remarks))
    context = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    replies = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    return Chat([*system, *messages_of(context, remarks, to_learn=False), *messages_of(replies, remarks)])


def _alpaca(row: Mapping[str, Any], remarks: Remarks) -> list[Message]:
    question = "\n\n".join(
        text_of(row[key], key, remarks) for key in ("instruction", "input") if row.get(key, "") != ""
    )
    turns = [*list_of(row.get("history") or [], "history"), (question, row["output"])]
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise BadRow("its history is not a list of [question, answer] pairs")
    return [
        Message(role, text_of(said, role, remarks), supervised=role == "assistant")
        for turn in turns
        for role, said in zip(("user", "assistant"), turn, strict=True)
    ]


def _tokens(row: Mapping[str, Any]) -> Example:
    ids = list_of(row["input_ids"], "input_ids")
    labels = list_of(row["labels"], "labels") if "labels" in row else ids
    mask = list_of(row["attention_mask"], "attention_mask") if "attention_mask" in row else [1] * len(ids)
    if len(mask) != len(ids) or not all(type(token) is int for token in (*ids, *labels)):
        raise BadRow("its input_ids, labels and attention_mask are not matching lists of whole numbers")
    if min(ids, default=0) < 0 or any(label < 0 and label != IGNORED for label in labels):
        raise BadRow(f"it has a negative token id; only labels may be {IGNORED}")
    return PaddedExample(ids, labels, mask) if not all(mask) else Example(ids, labels)


@dataclass(frozen=True)
class PaddedExample(Example):
    mask: Sequence[int]
