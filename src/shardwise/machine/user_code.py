"""Finds and runs users' own functions, so that whatever they raise becomes a failure that names them."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.machine.group import Group
from shardwise.machine.signals import StopAtOnce

_PACKAGE = Path(__file__).parents[1]


class UserCodeFailed(ShardwiseError):
    """The user's own code failed. In training, the weights are still those of a whole step."""


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def functions_named(given: Iterable[Any], flag: str) -> list[Callable[..., Any]]:
    """Each of these is a function already, or FILE.py:NAME. A file runs only once."""

    @cache
    def functions_in(path: Path) -> dict[str, Callable[..., Any]]:
        folder = str(path.parent)
        sys.path.insert(0, folder)  # as when Python runs it, so that it can import its neighbours
        try:
            with user_code("it", KeyboardInterrupt):
                names = runpy.run_path(str(path), run_name=path.stem)
        except UserCodeFailed as error:
            raise ShardwiseError(f"{path} cannot be loaded: {error}\nCorrect it.") from error
        finally:
            if folder in sys.path:
                sys.path.remove(folder)
        return {name: each for name, each in names.items() if callable(each)}

    def named(text: str) -> Callable[..., Any]:
        file, _, name = text.rpartition(":")
        if not (path := Path(file).expanduser()).is_file():
            cause = f"There is no file {path}" if file else f"{text} names no function"
            raise ShardwiseError(f"{cause}. Give {flag} as FILE.py:NAME, or in Python the function.")
        if name not in (functions := functions_in(path)):
            raise ShardwiseError(f"{file} has no function {name}.{did_you_mean(name, functions)} Check {flag}.")
        return functions[name]

    return [each if callable(each) else named(str(each)) for each in given]


@contextmanager
def user_code(what: str, *passing: type[BaseException]) -> Iterator[None]:
    """Reports all but the `passing` errors, even `sys.exit`, and restores the gradient mode and the working folder."""
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), chdir(os.curdir):
            yield
    except BaseException as error:
        if isinstance(error, (StopAtOnce, UserCodeFailed, *passing)):
            raise
        raise UserCodeFailed(f"{what} raised {_described(error)}.") from error


def tensor_from(what: str, shape: torch.Size, call: Callable[[], object]) -> torch.Tensor:
    """Calls a function of the user's that must give a tensor of this shape."""
    with user_code(what, KeyboardInterrupt):
        result = call()
    if not isinstance(result, torch.Tensor) or result.shape != shape:
        found = list(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise UserCodeFailed(f"{what} gave {found}, and must give a tensor of {list(shape)}.")
    return result


def raise_on_all(failure: UserCodeFailed | None, group: Group) -> None:
    """Every process calls this. If the user's code failed on any, all raise, so that all take part in saving."""
    if first := next(filter(None, group.all_gather(failure)), None):
        raise failure or first


def _described(error: BaseException) -> str:
    lines = str(traceback.TracebackException.from_exception(error)).strip().splitlines()  # its __str__ may raise too
    gist = ": ".join([type(error).__name__, *(line.rstrip(". ") for line in lines[:1])])
    frames = traceback.extract_tb(error.__traceback__)
    # The user's own line says more than that of a library, such as wandb's wrapper of sys.exit.
    own = [frame for frame in frames if "site-packages" not in Path(frame.filename).parts]
    place = next((frame for frame in reversed(own) if not _is_ours(frame)), frames[-1])
    if isinstance(error, SyntaxError) or _is_ours(frames[-1]):
        return gist
    return f"{gist} ({Path(place.filename).name}, line {place.lineno})"


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_PACKAGE)
