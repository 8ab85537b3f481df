"""Reads preference pairs, and the prompts that a model answers by itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwise.data.forms.forms import alpaca_turns, as_turns, is_chat, system_of
from shardwise.data.forms.messages import are_messages, chat_of, last_turn, messages_of, reference_of, role_of
from shardwise.data.forms.values import list_of, text_of
from shardwise.data.readers.rows import BadRow, Choice, Message, Pair, Prompt, Wanted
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
        messages = messages_of(row["messages"], remarks)
        return messages[:-1] if messages and messages[-1].role == "assistant" else messages
    if "instruction" in row:
        return alpaca_turns({**row, "output": ""}, remarks)[:-1]
    remarks.unused((key, row.get(key)) for key in ("history",))
    return asked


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


def prompt_of(form: str, row: Mapping[str, Any], others: Mapping[Any, Any], wanted: Wanted, remarks: Remarks) -> Prompt:
    """The `others` are the row's remaining columns. Its own answer is held back, as the column `reference`."""
    if form == "tree":
        raise BadRow("it is a tree of replies, and --metric needs one answer")
    if taken := [key for key in others if key in _RESERVED]:
        raise BadRow(f"its column {taken[0]} has the name of an argument that reward functions get. Rename it")
    given, answer = _prompt_and_answer(row, remarks)
    columns = {str(key): value for key, value in others.items()}
    columns |= {key: row[key] for key in ("tools", "chat_template_kwargs") if key in row}
    if wanted == "answers" or (answer is not None and "reference" not in columns):
        remarks.unused([] if answer is None else [("reference", columns.get("reference"))])
        columns["reference"] = columns.get("reference") if answer is None else reference_of(answer, remarks)
    prompt = given if isinstance(given, str) else chat_of(messages_of(given, remarks, to_learn=False), row)
    return Prompt(prompt, columns | {"prompts": given})


def _prompt_and_answer(row: Mapping[str, Any], remarks: Remarks) -> tuple[str | list[Any], Any]:
    """Returns the text or the messages that the model is shown, and what the row answers, if it does."""
    given = _listed(row.get("prompt", row.get("question", row.get("input", ""))))
    if "messages" in row:
        given = list_of(row["messages"], "conversation")
    elif "instruction" in row:
        given = [{"role": each.role, "content": each.content} for each in _context(row, [], remarks)]
    answer = _listed(row.get("completion", row.get("output", row.get("chosen"))))
    if are_messages(reply := as_turns(answer, "")):  # they follow the prompt, or hold all of the chat
        given, answer = as_turns(given, "user") + reply if role_of(reply[0]) == "assistant" else reply, None
    if not is_chat(row, given):
        return text_of(given, "prompt", remarks), answer
    turns = [{"role": "system", "content": each.content} for each in system_of(row, remarks)] + as_turns(given, "user")
    end = last_turn(turns)
    return turns[:end], turns[end:] or None if answer is None else answer
