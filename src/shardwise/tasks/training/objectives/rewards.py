"""The user's reward functions: finds them, calls them as TRL does, and checks what they return."""

import asyncio
import inspect
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.tasks.training.user_code import UserCodeFailed, UserCodeInterrupted, name_of, user_code

Reward = Callable[..., Any]
_LARGEST = torch.finfo(torch.float32).max  # TRL's limit too. Sums and squares of such rewards stay finite in Python


class Rewards:
    def __init__(self, given: Sequence[Any]) -> None:
        names_in = cache(_names_in)
        given = [
            part
            for each in given
            for part in (re.split(r"(?<=\w),(?=[^,]*:)", each) if isinstance(each, str) else [each])
        ]
        self._functions = [each if callable(each) else _named(each, names_in) for each in given]

    def __call__(self, columns: Mapping[str, Sequence[Any]]) -> list[float | None]:
        """Sums the functions for each completion. One that gives None does not apply, and if none does it has None."""
        rows = zip(*(_called(function, columns) for function in self._functions), strict=True)
        return [None if all(value is None for value in row) else sum(filter(None, row), 0.0) for row in rows]


def _names_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ShardwiseError(f"There is no file {path}. Give --reward-funcs as FILE.py:NAME.")
    folder = str(path.parent)
    sys.path.insert(0, folder)  # as when Python runs it, so that it can import its neighbours
    try:
        with user_code("it"):
            return runpy.run_path(str(path), run_name=path.stem)
    except UserCodeInterrupted:
        raise KeyboardInterrupt from None
    except UserCodeFailed as error:
        raise ShardwiseError(f"{path} cannot be loaded: {error}\nCorrect it.") from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


def _named(given: object, names_in: Callable[[Path], dict[str, Any]]) -> Reward:
    file, _, name = str(given).rpartition(":")
    if not file:
        raise ShardwiseError(f"{given} names no reward function. Give FILE.py:NAME, or in Python the function.")
    names = names_in(Path(file).expanduser())
    functions: dict[str, Reward] = {key: each for key, each in names.items() if callable(each)}
    if name not in functions:
        raise ShardwiseError(f"{file} has no function {name}.{did_you_mean(name, functions)} Check --reward-funcs.")
    return functions[name]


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
