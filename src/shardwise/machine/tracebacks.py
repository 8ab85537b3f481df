"""Empties the traceback of a failed call. A shell keeps the last one, and with it the call's caches and weights."""

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FrameType, FunctionType


@contextmanager
def clearing_tracebacks() -> Iterator[None]:
    """An error that leaves this block still prints in full, but its frames have lost their local variables."""
    seen = {id(sys.exception())}  # an error that the caller is handling is not ours to clear
    try:
        yield
    except BaseException as raised:
        waiting: list[BaseException | None] = [raised]
        while waiting:
            if (error := waiting.pop()) is not None and id(error) not in seen:
                seen.add(id(error))
                waiting += [error.__cause__, error.__context__]
                for frame, _ in traceback.walk_tb(error.__traceback__):
                    with suppress(RuntimeError):  # the frame is still running
                        _clear(frame)
        raise


def _clear(frame: FrameType) -> None:
    module = str(frame.f_globals.get("__name__"))
    if module == "__main__":  # the caller may want to debug its own functions
        return
    held = gc.get_referents(frame)
    frame.clear()
    if module.startswith(("shardwise.", "torch.nn.")):
        # The variables that this frame shared with inner functions would live on in those functions' frames.
        functions = [each for each in held if type(each) is FunctionType and each.__code__ is frame.f_code]
        outer = {id(cell) for function in functions for cell in function.__closure__ or ()}
        for cell in held if functions else ():
            if type(cell) is CellType and id(cell) not in outer:
                cell.cell_contents = None
