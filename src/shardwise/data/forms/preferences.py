"""Reads preference pairs, and the prompts that a model answers by itself."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwise.data.forms.forms import alpaca_turns, as_turns, is_chat, system_of
from shardwise.data.forms.messages import chat_of, messages_of
from shardwise.data.forms.values import list_of, text_of
from shardwise.data.readers.rows import BadRow, Choice, Message, Pair, Prompt
from shardwise.data.remarks import Remarks
from shardwise.runtime.examples import shared_length

_SIDES = ("chosen", "rejected")
_RESERVED = ("prompts", "completions", "completion_ids")


def choice_of(row: Mapping[str, Any], remarks: Remarks) -> Choice:
    sides = [_listed(row[side]) for side in _SIDES]
    asking = [key for key in ("prompt", "question", *["input"] * ("instruction" not in row)) if row.get(key)]
    remarks.unused((key, row[key]) for key in asking[1:])
    prompt = _listed(row[asking[0]]) if asking else ""
    if not (is_chat(row, prompt, *sides) or "messages" in row or "instruction" in row):
        chosen, rejected = (text_of(value, side, remarks) for side, value in zip(_SIDES, sides, strict=True))
        return _of_texts(text_of(prompt, "prompt", remarks), chosen, rejected, remarks)
    better, worse = (messages_of(as_turns(value, "assistant"), remarks) for value in sides)
    if not (better and worse):
        raise BadRow("one side of its pair has no message")
    asked = messages_of(as_turns(prompt, "user"), remarks) if prompt else []
    context = _context(row, asked, remarks) if better[0].role == "assistant" else _before(asked, better)
    if "instruction" not in row and any(message not in (*context, *better) for message in asked):
        remarks.unused([(asking[0], row[asking[0]])])
    shared = min(shared_length(better, worse), len(better) - 1, len(worse) - 1)
    if not (context or shared):
        raise BadRow(
            "it has no prompt, and its chosen and rejected do not begin with the same messages. "
            "Name its column with --columns prompt=NAME"
        )
    if "assistant" not in (better[shared].role, worse[shared].role):
        remarks.note("unlike", "The sides of some pairs differ before the reply, so they answer different prompts.")
    return choice_after([*system_of(row, remarks), *context, *better[:shared]], better[shared:], worse[shared:], row)


def choice_after(
    context: Sequence[Message], chosen: Sequence[Message], rejected: Sequence[Message], row: Mapping[str, Any]
) -> Choice:
    unlearned = [replace(message, supervised=False) for message in context]
    return Choice(chat_of([*unlearned, *chosen], row), chat_of([*unlearned, *rejected], row))


def _listed(value: Any) -> Any:
    """A table holds messages as JSON text, or as pandas writes a list."""
    if not (isinstance(value, str) and re.match(r"""\[\s*\{\s*['"](role|content|from)['"]""", value)):
        return value
    if '"' in value.partition(":")[0]:
        return list_of(value, "list of messages")
    raise BadRow("its messages are written as Python text, as pandas does. Save them as JSON, or with to_json")


def _before(asked: list[Message], side: Sequence[Message]) -> list[Message]:
    """Returns what comes before a side that begins with the user's turn, and so may repeat the end of the prompt."""
    repeated = (at for at in range(len(asked)) if asked[at:] == side[: len(asked) - at])
    return asked[: next(repeated, 0 if asked and asked[-1].role == "user" else len(asked))]


def _context(row: Mapping[str, Any], asked: list[Message], remarks: Remarks) -> list[Message]:
    """Finds the prompt of sides that hold only the replies."""
    if "messages" in row:
        return _unanswered(messages_of(row["messages"], remarks))
    if "instruction" in row:
        return alpaca_turns({**row, "output": ""}, remarks)[:-1]
    remarks.unused((key, row.get(key)) for key in ("history",))
    return asked


def _unanswered(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages and messages[-1].role == "assistant" else messages


def _of_texts(prompt: str, chosen: str, rejected: str, remarks: Remarks) -> Choice:
    if not prompt:
        cut = shared_length(chosen, rejected)
        if not cut:
            raise BadRow("it has no prompt, and its chosen and rejected do not begin alike. Use --columns prompt=NAME")
        cut -= chosen[:cut].endswith(" ")  # a space belongs to the word after it
        prompt, chosen, rejected = chosen[:cut], chosen[cut:], rejected[cut:]
    if not (chosen.strip() and rejected.strip()):
        remarks.note("empty", "Some pairs have an empty side, which is learned as the end token alone.")
    return Choice(Pair(prompt, chosen), Pair(prompt, rejected))


def prompt_of(row: Mapping[str, Any], others: Mapping[Any, Any], remarks: Remarks) -> Prompt:
    """The `others` are the row's remaining columns. A last message of the assistant's is left to the model to write."""
    if taken := [key for key in others if key in _RESERVED]:
        raise BadRow(f"its column {taken[0]} has the name of an argument that reward functions get. Rename it")
    given = _listed(row["prompt"]) if "prompt" in row else list_of(row["messages"], "conversation")
    columns = {str(key): value for key, value in others.items()}
    if not is_chat(row, given):
        text = text_of(given, "prompt", remarks)
        return Prompt(text, _as_json({**columns, "prompts": text}))
    turns, system = as_turns(given, "user"), system_of(row, remarks)
    messages = messages_of(turns, remarks, to_learn=False)
    if len(asked := _unanswered(messages)) < len(messages):
        remarks.note("answered", "A last message of the assistant's is left out, as the model writes its own.")
    shown = [*({"role": "system", "content": each.content} for each in system), *turns[: len(asked)]]
    return Prompt(chat_of(system + asked, row), _as_json({**columns, "prompts": shown}))


def _as_json(row: Mapping[str, Any]) -> Any:
    return json.loads(json.dumps(row, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)))
