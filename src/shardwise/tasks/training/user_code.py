"""Runs users' rewards and callbacks, so that whatever they raise becomes a failure that the loop can save before."""

import os
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import torch

from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.machine.signals import StopAtOnce

_PACKAGE = Path(__file__).parents[2]


class UserCodeFailed(ShardwiseError):
    """The user's own code failed between two steps, so the weights are those of a whole step."""


class UserCodeInterrupted(UserCodeFailed):
    """The user's own code raised KeyboardInterrupt, which the run raises too once it is saved."""


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Reports anything raised inside, even by `sys.exit`, and restores the gradient mode and the working folder."""
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), chdir(os.curdir):
            yield
    except (StopAtOnce, UserCodeFailed):
        raise
    except BaseException as error:
        kind = UserCodeInterrupted if isinstance(error, KeyboardInterrupt) else UserCodeFailed
        raise kind(f"{what} raised {_described(error)}.") from error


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
