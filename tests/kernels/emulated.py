"""Makes each `KernelCall` in another processor's build, under qemu-user, so that the ordinary tests can check it."""

import ctypes
import mmap
import os
import subprocess
from contextlib import contextmanager

import numpy as np
import torch

from shardwise.kernels import library
from shardwise.kernels.matrix import Stored
from shardwise.kernels.mixture import StoredExpert

SHARED_BYTES = 1 << 28
_ALIGNMENT = 64


def _is_table(argument):
    return isinstance(argument, ctypes.Array) and argument._type_ is StoredExpert


def _kept_by(value):
    """The matrices that a table of experts keeps alive."""
    if isinstance(value, Stored):
        yield value
    elif isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _kept_by(each)


def _spans(call):
    """Where each of a call's tensors starts and ends in memory."""
    in_tables = (matrix for each in call._arguments if _is_table(each) for matrix in _kept_by(each._objects))
    for argument in (*call._arguments, *in_tables):
        matrix = argument.matrix if isinstance(argument, Stored) else argument
        for part in vars(matrix).values() if hasattr(matrix, "codes") else [matrix]:
            if isinstance(part, torch.Tensor) and part.numel():
                last = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
                yield part.data_ptr(), part.data_ptr() + (last + 1) * part.itemsize


def _joined(spans):
    """Tensors that overlap must still do so in their copies."""
    joined = []
    for start, stop in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return [(start, stop - start) for start, stop in joined]


class _Emulator:
    def __init__(self, process, memory):
        self._process, self._memory = process, np.frombuffer(memory, np.uint8)
        self._base, *functions = map(int, process.stdout.readline().split())
        self._functions = dict(zip(library._SIGNATURES, functions, strict=True))

    def run(self, call):
        """Copies the tensors to the shared memory, and what has changed back again."""
        calls, self._used = call.calls or [call], 0
        self._copies = {}
        for start, size in _joined(span for each in calls for span in _spans(each)):
            own = np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8)
            self._copies[start, size] = own, self._put(own, start % _ALIGNMENT)
        packed = b"".join(
            library._layout(each.name).pack(self._functions[each.name], *map(self._moved, each._arguments))
            for each in calls
        )
        print(self._base + self._put(packed), len(calls), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n", f"{call.name} crashed"
        for own, at in self._copies.values():
            if not np.array_equal(own, theirs := self._memory[at : at + len(own)]):
                own[:] = theirs

    def _put(self, data, misalignment=0):
        at = self._used + -self._used % _ALIGNMENT + misalignment
        self._used = at + len(data)
        self._memory[at : self._used] = np.frombuffer(data, np.uint8)
        return at

    def _address(self, pointer):
        if not pointer:
            return 0
        start, size = max(each for each in self._copies if each[0] <= pointer)
        assert pointer <= start + size
        return self._base + self._copies[start, size][1] + pointer - start

    def _moved(self, argument):
        if isinstance(argument, torch.Tensor):
            return self._address(argument.data_ptr()) if argument.numel() else 0
        if isinstance(argument, Stored):
            argument = Stored.from_buffer_copy(argument)
            for name in ("data", "table", "scales"):
                setattr(argument, name, self._address(getattr(argument, name)))
        if _is_table(argument):
            return self._base + self._put(np.array([self._moved_expert(each) for each in argument]).tobytes())
        if isinstance(argument, ctypes.Structure | ctypes.Array):
            return self._base + self._put(bytes(argument))
        return 0 if argument is None else argument

    def _moved_expert(self, expert):
        matrices = [self._moved(each.contents) if each else 0 for each in expert.matrices]
        size = 8 * expert.first_rows * (2 if matrices[2] else 1)
        order = self._base + self._put(ctypes.string_at(expert.order, size)) if expert.order else 0
        return [*matrices, order, expert.first_rows]


@contextmanager
def emulating(command, patch):
    """`command` starts emulated.c with its library."""
    with os.fdopen(os.memfd_create("kernels"), "wb") as file:
        file.truncate(SHARED_BYTES)
        command = [*command, str(file.fileno()), str(SHARED_BYTES), *library._SIGNATURES]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file.fileno()]}
        with subprocess.Popen(command, text=True, **pipes) as process:
            emulator = _Emulator(process, mmap.mmap(file.fileno(), SHARED_BYTES))
            patch.setattr(library.KernelCall, "__call__", lambda call: emulator.run(call))
            yield
