"""Checks that the package can be imported on this system, and makes that faster for the command and its ranks."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from shardwise.errors import ShardwiseError


def require_unix() -> None:
    if sys.platform == "win32" or find_spec("fcntl") is None:
        raise ShardwiseError("shardwise runs on Linux and macOS. On Windows, run it inside WSL (wsl --install).")


@contextmanager
def importing() -> Iterator[None]:
    """torch and transformers make millions of lasting objects. Searching them for garbage takes seconds."""
    if "transformers" in sys.modules:  # as in a user's own program, whose collector is left alone
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_nanobind)


def _unfreeze_for_nanobind() -> None:
    """Libraries built with nanobind, such as Triton, report frozen objects as leaks. Others exit faster with them."""
    if any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.unfreeze()
