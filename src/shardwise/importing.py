"""Faster imports for the command and its ranks."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
