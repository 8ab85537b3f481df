"""The user's reward functions: finds them, calls them as TRL does, and checks what they return."""

import asyncio
import inspect
import math
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError, did_you_mean, first_line
from shardwise.training.objectives.base import ObjectiveFailed

Reward = Callable[..., Any]


class Rewards:
    def __init__(self, given: Sequence[Any]) -> None:
        names_in = cache(_names_in)
        given = [
            part
            for each in given
            for part in (re.split(r"(?<=\w),(?=[^,]*:)", each) if isinstance(each, str) else [each])
        ]
        self._functions = [each if callable(each) else _named(each, names_in) for each in given]

    def __call__(self, columns: Mapping[str, Sequence[Any]]) -> list[float]:
        """The sum of the functions for each completion. One that gives None does not apply to that completion."""
        rows = list(zip(*(_called(function, columns) for function in self._functions), strict=True))
        if any(all(value is None for value in row) for row in rows):
            raise ObjectiveFailed("every reward function gave None for a completion. Make one of them give a number.")
        return [sum(filter(None, row), 0.0) for row in rows]


def _names_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ShardwiseError(f"There is no file {path}. Give --reward-funcs as FILE.py:NAME.")
    sys.path.insert(0, str(path.parent))  # as when Python runs it, so that it can import its neighbours
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        raise ShardwiseError(f"{path} cannot be loaded: {_described(error)}.\nCorrect it.") from error
    finally:
        sys.path.remove(str(path.parent))


def _named(given: object, names_in: Callable[[Path], dict[str, Any]]) -> Reward:
    file, _, name = str(given).rpartition(":")
    if not file:
        raise ShardwiseError(f"{given} names no reward function. Give FILE.py:NAME, or in Python the function.")
    functions: dict[str, Reward] = {
        key: each for key, each in names_in(Path(file).expanduser()).items() if callable(each)
    }
    if name not in functions:
        raise ShardwiseError(f"{file} has no function {name}.{did_you_mean(name, functions)} Check --reward-funcs.")
    return functions[name]


def _awaited(coroutine: Any) -> Any:
    with ThreadPoolExecutor(1) as pool:  # a notebook's own thread has a running loop
        return pool.submit(asyncio.run, coroutine).result()


def _described(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = (
        ""
        if isinstance(error, SyntaxError) or place.filename == __file__
        else f" ({Path(place.filename).name}, line {place.lineno})"
    )
    return f"{type(error).__name__}: {first_line(error)}{where}"


def _called(function: Reward, columns: Mapping[str, Sequence[Any]]) -> list[float | None]:
    name, count = getattr(function, "__name__", type(function).__name__), len(columns["completions"])
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    try:
        result = function(**{key: list(values) for key, values in columns.items() if takes_all or key in parameters})
        result = _awaited(result) if inspect.iscoroutine(result) else result
    except Exception as error:
        raise ObjectiveFailed(f"the reward function {name} raised {_described(error)}.") from error
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or isinstance(result, Mapping | set | str):
        raise ObjectiveFailed(
            f"the reward function {name} gave {result!r:.80}, and must give a list of {count} numbers, one for each "
            "completion."
        )
    for value, completion in zip(values, columns["completions"], strict=True):
        if value is not None and not math.isfinite(value):
            raise ObjectiveFailed(
                f"the reward function {name} gave {value}, which is not finite, for {completion!r:.80}."
            )
    return values
