"""What a public call borrows from its process and gives back: allocators' settings, threads and the environment.

A failed call also empties its traceback, because a shell keeps the last one, and with it the call's caches and weights.
"""

import ctypes
import faulthandler
import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from shardwise.machine.allocator import restore_allocator, tune_allocator
from shardwise.machine.capabilities import capabilities
from shardwise.machine.host import usable_threads

# oneDNN keeps about 400 KiB of generated code for each of the last 1024 shapes, and passes seldom repeat their
# number of rows. One pass has fewer shapes than this. Both caches read their limit at their first use.
_ONEDNN_CACHES = {"LRU_CACHE_CAPACITY": "48", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "48"}
_STANDARD_ERROR = 2
_SOFT_PAUSE = 1  # from omp.h

_call = ContextVar[ExitStack]("call")


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Gives a context variable this value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


_lock = threading.Lock()
_callers = 0
_shared = ExitStack()
"""Undoes the settings that all threads share."""
_caps: dict[str, tuple[float, dict[int, int]]] = {}
"""For each capped device, the share of it that the caller allowed, and the room of each model that is in a call."""


@contextmanager
def process_settings(*, release_freed: bool = True) -> Iterator[None]:
    """Wraps every public call. What threads share is restored when the last call in progress ends.

    malloc releases freed memory at once unless a plan has said otherwise, because building a model allocates each
    weight for a moment. In glibc's heap that can leave gigabytes of holes, which would never be given back.
    """
    global _callers
    with _lock:
        _callers += 1
        # Truncating a weight file while a tile of it is being read raises SIGBUS, which would end us in silence.
        if not faulthandler.is_enabled():
            faulthandler.enable(_STANDARD_ERROR, all_threads=False)
            _shared.callback(faulthandler.disable)
    with clearing_tracebacks(), ExitStack() as restore:
        restore.callback(_leave)
        restore.callback(_call.reset, _call.set(restore))
        tune_allocator(release_freed=release_freed)
        set_environment({name: value for name, value in _ONEDNN_CACHES.items() if name not in os.environ})
        if (threads := usable_threads()) < torch.get_num_threads():
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        _leave_torch_modes(restore)
        yield


def _leave_torch_modes(restore: ExitStack) -> None:
    """A call's options alone decide its dtypes and devices, whatever the caller has made the default."""
    for device in filter(None, (torch.device("cpu"), torch.accelerator.current_accelerator())):
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
    if torch.is_inference_mode_enabled():  # its tensors cannot be trained, or changed by a later call
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.no_grad())
    if torch.get_default_device().type != "cpu":
        restore.enter_context(torch.device("cpu"))
    if torch.get_default_dtype() != torch.float32:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)


def _leave() -> None:
    global _callers
    with _lock:
        _callers -= 1
        if not _callers:
            restore_allocator()
            _shared.close()


def set_environment(values: Mapping[str, str]) -> None:
    """Sets variables for libraries that take their settings in no other way."""
    with _lock:
        for name, value in values.items():
            if name in os.environ:
                _shared.callback(os.environ.update, {name: os.environ[name]})
            else:
                _shared.callback(os.environ.pop, name, None)
            os.environ[name] = value


def cap_allocator(device: str, model: object, room: int) -> None:
    """Lets torch take only `room` bytes beyond the tensors that exist now, and the room of other threads' models."""
    if not capabilities(device).capped:
        return
    module = torch.get_device_module(device)
    with _lock:
        if device not in _caps:
            _caps[device] = module.get_per_process_memory_fraction(device), {}
            _shared.callback(lambda: module.set_per_process_memory_fraction(_caps.pop(device)[0], device))
        allowed, rooms = _caps[device]
        rooms[id(model)] = room
        limit, whole = module.memory_allocated(device) + sum(rooms.values()), module.get_device_properties(device)
        module.set_per_process_memory_fraction(min(limit / whole.total_memory, allowed), device)


def end_own_workers() -> None:
    """Ends the calling thread's OpenMP workers, which start again when it next computes.

    Each thread that computes gets its own. While there are more of them than cores, GNU's runtime lets them sleep
    between operations, and that makes a small model's step take half as long again.
    """
    if pause := _gnu_openmp_pause():
        pause(_SOFT_PAUSE)


@cache
def _gnu_openmp_pause() -> "ctypes._NamedFuncPointer | None":
    library = ctypes.CDLL(torch._C.__file__)  # a lookup in it also searches the runtime that it links
    return None if hasattr(library, "kmp_get_blocktime") else getattr(library, "omp_pause_resource_all", None)


def hold(setting: AbstractContextManager[None]) -> None:
    """Enters a context, and leaves it when the current call ends."""
    _call.get().enter_context(setting)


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
