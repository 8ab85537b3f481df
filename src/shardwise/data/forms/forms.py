"""Recognises what a row is by its keys, and turns it into a record."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.data.forms.messages import chat_of, messages_of
from shardwise.data.forms.values import list_of, parsed, text_of
from shardwise.data.readers.rows import BadRow, IsPair, Message, PaddedExample, Pair, Record, Wanted
from shardwise.data.remarks import Remarks, is_empty, plain
from shardwise.errors import ShardwiseError, did_you_mean, some_of
from shardwise.runtime.examples import IGNORED

_OF_A_CHAT = ("system", "tools", "chat_template_kwargs")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_SYNONYMS = _TABLE["synonyms"]


class _Form(NamedTuple):
    required: Sequence[str]
    optional: Sequence[str] = ()
    also: Sequence[str] = ()
    kept: Sequence[str] = ()


class Recogniser:
    """`columns` maps roles, such as `prompt`, to the user's column names. They then decide the form."""

    def __init__(self, columns: Mapping[str, str], wanted: Wanted = "replies") -> None:
        self._wanted, self._forms = wanted, {name: _Form(**keys) for name, keys in _TABLE[wanted].items()}
        self._keys = keys = {key for of in self._forms.values() for key in (*of.required, *of.optional, *of.kept)}
        for role in columns:
            if role not in keys:
                raise ShardwiseError(
                    f"--columns cannot map '{role}'.{did_you_mean(role, keys)} It maps: {', '.join(sorted(keys))}."
                )
        self._columns = {role: plain(column) for role, column in columns.items()}
        self._matched = lru_cache(1000)(self._match)  # most rows have the keys of an earlier one

    def knows(self, column: str) -> bool:
        return plain(column) in (*self._keys, *_SYNONYMS, *self._columns.values())

    def recognise(self, value: Any) -> tuple[str, dict[str, Any], dict[Any, Any]]:
        """Returns the form's name, what the form reads under our names for its keys, and the rest of the row."""
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, str | list):
            value = {"prompt" if self._wanted == "prompts" else "text" if isinstance(value, str) else "messages": value}
        if not isinstance(value, Mapping):
            raise BadRow(f"{value!r:.40} is not an object with named fields")
        if "preferred_output" in value:
            value = _from_openai(value)
        form, names, others = self._matched(tuple(key for key, item in value.items() if item is not None))
        return form, {name: value[key] for name, key in names.items()}, {key: value[key] for key in others}

    def _match(self, keys: Sequence[Any]) -> tuple[str, dict[str, Any], list[Any]]:
        """Returns the form's name, the row's key for each of ours that it reads, and the row's other keys."""
        present = {plain(key): key for key in keys}
        if absent := [column for column in self._columns.values() if column not in present]:
            raise BadRow(f"it has no column {absent[0]}, only {some_of(keys, 8)}")
        names = {role: present[word] for word, roles in _SYNONYMS.items() if word in present for role in roles}
        names |= present | {role: present[column] for role, column in self._columns.items()}
        strange = [key for key in present if not self.knows(key)]
        mapped = self._columns.keys()
        for form, (required, optional, also, kept) in self._forms.items():
            if mapped - {*required, *optional, *kept} or (mapped == {"text"} and form != "text"):
                continue
            lacking = [key for key in (*required, *optional) if key not in names]
            near = ((key, word) for key in lacking for word in get_close_matches(key, strange, 1, 0.8))
            slips = {key: word for key, word in near if abs(len(key) - len(word)) < 2}
            # ParlAI's form is let off, as `label` is a common column beside `text`.
            if slips and form != "dialogue" and {*required} <= {*names, *slips}:
                key, slip = next(iter(slips.items()))
                raise BadRow(f"it has the key '{slip}'. Did you mean {key}? Rename it, or use --columns {key}={slip}")
            if {*required} <= names.keys():
                read = {name: key for name, key in names.items() if name in (*required, *optional, *also, *kept)}
                used = [key for name, key in read.items() if name not in kept]
                return form, read, [key for key in keys if key not in used]
        if self._wanted == "replies" and "chosen" in present and "rejected" in present:
            raise IsPair(
                "it is a preference pair (chosen and rejected), which needs --objective dpo. To learn the chosen "
                f"reply alone, use --columns {'completion' if 'prompt' in names else 'messages'}=chosen"
            )
        raise BadRow(f"its keys ({some_of(keys, 8)}) {_TABLE['refusals'][self._wanted]}")


def _from_openai(row: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's preference rows hold their messages and tools under `input`, and have their own names for the sides."""
    names = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
    renamed = {names.get(key, key): value for key, value in row.items()}
    given = row.get("input")
    if isinstance(given, str) and re.match(r'\s*\{.*"messages"\s*:', given, re.DOTALL):  # a table holds it as JSON text
        given = parsed(given, "input")
    return {**renamed, "input": None, **given} if isinstance(given, Mapping) else renamed


def record_of(form: str, row: Mapping[str, Any], remarks: Remarks) -> Record:
    """Converts a row of a form in which one row is one record."""
    if form == "text":
        if isinstance(row["text"], list):
            raise BadRow("its text is a list. Give each text a row of its own")
        return text_of(row["text"], "text", remarks)
    if form == "tokens":
        return _tokens(row)
    system = system_of(row, remarks)
    if form == "messages":
        return chat_of(system + messages_of(row["messages"], remarks), row)
    if form == "alpaca":
        return chat_of(system + alpaca_turns(row, remarks), row)
    prompt, completion = row["prompt"], row["completion"]
    if not is_chat(row, prompt, completion):
        return Pair(text_of(prompt, "prompt", remarks), text_of(completion, "completion", remarks))
    context = messages_of(as_turns(prompt, "user"), remarks, to_learn=False)
    return chat_of([*system, *context, *messages_of(as_turns(completion, "assistant"), remarks)], row)


def system_of(row: Mapping[str, Any], remarks: Remarks) -> list[Message]:
    return [Message("system", text_of(row["system"], "system", remarks), False)] if row.get("system") else []


def is_chat(row: Mapping[str, Any], *values: Any) -> bool:
    return not all(is_empty(row.get(key)) for key in _OF_A_CHAT) or any(isinstance(v, list | Mapping) for v in values)


def as_turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value if isinstance(value, Mapping) else {"role": role, "content": value}]


def alpaca_turns(row: Mapping[str, Any], remarks: Remarks) -> list[Message]:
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


def _tokens(row: Mapping[str, Any]) -> PaddedExample:
    ids = list_of(row["input_ids"], "input_ids")
    labels = list_of(row["labels"], "labels") if "labels" in row else ids
    mask = list_of(row["attention_mask"], "attention_mask") if "attention_mask" in row else [1] * len(ids)
    if len(mask) != len(ids) or not all(type(token) is int for token in (*ids, *labels)):
        raise BadRow("its input_ids, labels and attention_mask are not matching lists of whole numbers")
    if min(ids, default=0) < 0 or any(label < 0 and label != IGNORED for label in labels):
        raise BadRow(f"it has a negative token id; only labels may be {IGNORED}")
    for name in filter(row.__contains__, _LOSS_MASKS):
        if len(learned := list_of(row[name], name)) != len(labels) or any(each not in (0, 1) for each in learned):
            raise BadRow(f"its {name} is not a 0 or 1 for each label")
        labels = [label if kept else IGNORED for label, kept in zip(labels, learned, strict=True)]
    return PaddedExample(ids, labels, mask)
