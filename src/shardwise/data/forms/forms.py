"""Recognises what a row is by its keys, and turns it into a record."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from shardwise.data.forms.kinds import PaddedExample, Pair, Record, Text, Wanted
from shardwise.data.forms.messages import chat_of, messages_of
from shardwise.data.forms.values import list_of, parsed, text_of
from shardwise.data.readers.rows import BadRow, IsPair, Message
from shardwise.data.remarks import Remarks, is_empty, plain
from shardwise.errors import ShardwiseError, did_you_mean, some_of
from shardwise.runtime.examples import IGNORED, Example

_OF_A_CHAT = ("system", "tools", "chat_template_kwargs")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_MESSAGE, _TREE = (("message_id", "text", "role"), ("parent_id",)), (("message_tree_id", "prompt"), ())
# Each form's required keys and optional ones. The first that a row has in full is taken.
_FORMS: dict[Wanted, dict[str, tuple[tuple[str, ...], tuple[str, ...]]]] = {
    "replies": {
        "tokens": (("input_ids",), ("labels", "attention_mask", *_LOSS_MASKS)),
        "messages": (("messages",), _OF_A_CHAT),
        "message": _MESSAGE,
        "alpaca": (("instruction", "output"), ("input", "history", *_OF_A_CHAT)),
        "pair": (("prompt", "completion"), _OF_A_CHAT),
        "tree": _TREE,
        "dialogue": (("text", "labels"), ("episode_done",)),
        "text": (("text",), ()),
    },
    "pairs": {
        "choice": (
            ("chosen", "rejected"),
            ("prompt", "question", "messages", "instruction", "input", "history", *_OF_A_CHAT),
        ),
        "message": _MESSAGE,
        "tree": _TREE,
    },
    "prompts": {"prompt": (("prompt",), _OF_A_CHAT), "unanswered": (("messages",), _OF_A_CHAT)},
}
_EXPECTED = {
    "replies": "make no known form, such as text, prompt and completion, instruction and output, or messages. Map "
    "them, as in --columns prompt=question,completion=answer",
    "pairs": "make no pair, which --objective dpo needs. Map them, as in --columns chosen=better,rejected=worse",
    "prompts": "hold no prompt, which --objective grpo needs. Map one, as in --columns prompt=question",
}
_SYNONYMS = {
    "conversations": ("messages",),
    "conversation": ("messages",),
    "response": ("output", "completion"),
    "context": ("input",),
    "system_prompt": ("system",),
    "functions": ("tools",),
}
# A flat Open-Assistant message is also ranked and filtered by these.
OASST_KEYS = ("rank", "deleted", "review_result", "lang", "label")


class Recogniser:
    """`columns` maps roles, such as `prompt`, to the user's column names. They then decide the form."""

    def __init__(self, columns: Mapping[str, str], wanted: Wanted = "replies") -> None:
        self._wanted, self._forms = wanted, _FORMS[wanted]
        self._keys = keys = {key for required, optional in self._forms.values() for key in required + optional}
        for role in columns:
            if role not in keys:
                raise ShardwiseError(
                    f"--columns cannot map '{role}'.{did_you_mean(role, keys)} It maps: {', '.join(sorted(keys))}."
                )
        self._columns = {role: plain(column) for role, column in columns.items()}
        self._seen: dict[tuple[Any, ...], tuple[str, dict[str, Any], list[Any]]] = {}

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
        keys = tuple(key for key, item in value.items() if item is not None)
        if keys not in self._seen:
            if len(self._seen) > 1000:
                self._seen.clear()
            form, names = self._match(keys)
            read = (*self._forms[form][0], *self._forms[form][1], *OASST_KEYS * (form == "message"))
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
        forms = {form: parts for form, parts in self._forms.items() if self._columns.keys() <= {*parts[0], *parts[1]}}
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
        if self._wanted == "replies" and "chosen" in present and "rejected" in present:
            raise IsPair(
                "it is a preference pair (chosen and rejected), which needs --objective dpo. To learn the chosen "
                f"reply alone, use --columns {'completion' if 'prompt' in names else 'messages'}=chosen"
            )
        raise BadRow(f"its keys ({some_of(keys, 8)}) {_EXPECTED[self._wanted]}")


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
        return Text(text_of(row["text"], "text", remarks))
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
    return (
        value
        if isinstance(value, list)
        else [value if isinstance(value, Mapping) else {"role": role, "content": value}]
    )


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


def _tokens(row: Mapping[str, Any]) -> Example:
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
    return PaddedExample(ids, labels, mask) if not all(mask) else Example(ids, labels)
