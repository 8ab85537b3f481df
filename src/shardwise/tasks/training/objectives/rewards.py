"""The user's reward functions: finds them, calls them as TRL does, and checks what they return."""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch

from shardwise.machine.user_code import UserCodeFailed, functions_named, name_of, user_code

Reward = Callable[..., Any]
_LARGEST = torch.finfo(torch.float32).max  # TRL's limit too. Sums and squares of such rewards stay finite in Python


class Rewards:
    def __init__(self, given: Sequence[Any]) -> None:
        given = [
            part
            for each in given
            for part in (re.split(r"(?<=\w),(?=[^,]*:)", each) if isinstance(each, str) else [each])
        ]
        self._functions = functions_named(given, "--reward-funcs")

    def __call__(self, columns: Mapping[str, Sequence[Any]]) -> list[float | None]:
        """Sums the functions for each completion. One that gives None does not apply, and if none does it has None."""
        rows = zip(*(_called(function, columns) for function in self._functions), strict=True)
        return [None if all(value is None for value in row) else sum(filter(None, row), 0.0) for row in rows]


def _awaited(coroutine: Any) -> Any:
    with ThreadPoolExecutor(1) as pool:  # a notebook's own thread has a running loop
        return pool.submit(asyncio.run, coroutine).result()


def _called(function: Reward, columns: Mapping[str, Sequence[Any]]) -> list[float | None]:
    what, count = f"the reward function {name_of(function)}", len(columns["completions"])
    with user_code(what):  # reading the result runs the user's code too, if that is a generator
        parameters = inspect.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        result = function(**{key: list(values) for key, values in columns.items() if takes_all or key in parameters})
        result = _awaited(result) if inspect.iscoroutine(result) else result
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
    if not isinstance(result, Iterable) or isinstance(result, Mapping | set | str | bytes):
        return []
    values = list(islice(result, most))
    try:
        return [None if value is None else float(value) for value in values]
    except (TypeError, ValueError):
        return []
