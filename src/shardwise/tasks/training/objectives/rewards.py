"""Reward functions, which are metrics too: finds them, calls them as TRL does, and checks what they return."""

import asyncio
import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import torch

from shardwise.data.dataset import Dataset, rows_in
from shardwise.data.forms.messages import are_messages, inline_reasoning, messages_of
from shardwise.data.remarks import Remarks
from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.machine.user_code import UserCodeFailed, functions_named, name_of, raise_on_all, user_code

Answer = tuple[Mapping[str, Any], Any, Sequence[int]]
"""Holds a row's columns, a completion as text or as a list of one message, and the completion's tokens."""
_LARGEST = torch.finfo(torch.float32).max  # TRL's limit too. Sums and squares of such rewards stay finite in Python


def _text(reply: Any) -> str:
    """Leaves out reasoning and outer spaces. A value that is neither text nor messages is written as JSON."""
    reply = "".join(each.content for each in messages_of(reply, Remarks())) if are_messages(reply) else reply
    return inline_reasoning(reply)[1].strip() if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)


def _json(text: str) -> object:
    """Gives one spelling to each JSON value, in which 1.0 is 1. Any other text equals nothing."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_float=lambda n: int(float(n)) if float(n).is_integer() else float(n))
        return json.dumps(value, sort_keys=True)
    return object()


def _calls(reply: Any) -> Counter[object]:
    messages = messages_of(reply, Remarks()) if are_messages(reply) else []
    return Counter(_json(json.dumps([call.name, call.arguments])) for each in messages for call in each.calls)


_BUILT_IN: dict[str, Callable[[Any, Any], bool]] = {
    "exact_match": lambda answer, wanted: _text(answer) == _text(wanted),
    "contains": lambda answer, wanted: _text(wanted) in _text(answer),
    "json_match": lambda answer, wanted: _json(_text(answer)) == _json(_text(wanted)),
    "tool_match": lambda answer, wanted: _calls(answer) == _calls(wanted),
}


def _matches(name: str, completions: list[Any], reference: list[Any]) -> list[bool | None]:
    """Only `tool_match` applies to a reference without text, which every answer would contain."""
    applies = (each is not None and (name == "tool_match" or _text(each)) for each in reference)
    return [_BUILT_IN[name](*pair) if has else None for has, *pair in zip(applies, completions, reference, strict=True)]


class Rewards:
    def __init__(self, given: Sequence[Any], flag: str, sources: Sequence[Dataset]) -> None:
        """The functions will score answers to the rows of these `sources`."""
        self.sources = sources
        comma = r"(?<=\w),(?=[^,]*:|\w+(?:,|$))"
        given = [part for each in given for part in (re.split(comma, each) if isinstance(each, str) else [each])]
        self.names = [each if isinstance(each, str) else name_of(each) for each in given]
        self.keys = [f"eval_{name.rpartition(':')[2]}" for name in self.names]  # in a run's metrics
        built_in = [each for each in given if isinstance(each, str) and ":" not in each]
        if name := next((each for each in built_in if each not in _BUILT_IN), None):
            raise ShardwiseError(f"{name} names no function. Give {flag} as FILE.py:NAME, or {', '.join(_BUILT_IN)}.")
        self._functions = functions_named([partial(_matches, x) if x in built_in else x for x in given], flag)
        self._columns = dict.fromkeys(name for row in rows_in(sources) for name in row) if given else {}
        if built_in and all(row.get("reference") in (None, "") for row in rows_in(sources)):
            raise ShardwiseError(
                f"{built_in[0]} compares an answer with its row's reference, and no row has one.\n"
                "End each chat with the assistant's turn, or name the column, as in --columns completion=answer."
            )

    def __call__(self, answers: Sequence[Answer], group: Group | None = None) -> list[tuple[float | None, ...]]:
        """All of a `group` call this. Each answer gets each function's score, or None where one does not apply."""
        columns = {name: [row.get(name) for row, _, _ in answers] for name in self._columns}
        columns |= {"completions": [each[1] for each in answers], "completion_ids": [list(each[2]) for each in answers]}
        scores, failure = [], None
        try:
            scores = [_called(function, columns) for function in self._functions if answers]
        except UserCodeFailed as error:
            failure = error
        raise_on_all(failure, group or Group())
        return list(zip(*scores, strict=True))


def _called(function: Callable[..., Any], columns: Mapping[str, Sequence[Any]]) -> list[float | None]:
    what, count = f"the reward function {name_of(function)}", len(columns["completions"])
    with user_code(what):  # reading the result runs the user's code too, if that is a generator
        parameters = inspect.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        result = function(**{key: list(values) for key, values in columns.items() if takes_all or key in parameters})
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as pool:  # a notebook's own thread has a running loop
                result = pool.submit(asyncio.run, result).result()
        values = _numbers(result, count + 1)
        if len(values) != count:
            raise UserCodeFailed(
                f"{what} gave {result!r:.80}, and must give a list of {count} numbers, one for each completion."
            )
    for value, completion in zip(values, columns["completions"], strict=True):
        if value is not None and not abs(value) <= _LARGEST:
            raise UserCodeFailed(f"{what} gave {value}, which is not finite in float32, for {completion!r:.80}.")
    return values


def _numbers(result: Any, most: int) -> list[float | None]:
    """Reads the first values of a function's result. One that is not a series of numbers gives none."""
    if isinstance(result, Iterable) and not isinstance(result, Mapping | set | str | bytes):
        values = list(islice(result, most))
        with suppress(TypeError, ValueError):
            return [None if value is None else float(value) for value in values]
    return []
