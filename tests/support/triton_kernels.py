"""Runs the Triton kernels on the simulated devices, under Triton's interpreter.

Triton is installed in a folder of its own, because torch and other libraries import it wherever they find it.
"""

import functools
import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.kernels.gpu import products
from shardwise.layouts import self_check
from shardwise.machine.capabilities import TABLE
from tests.support.simulated import operations, streams

FOLDER = Path(os.environ.get("TRITON_FOLDER", Path(sys.prefix, "triton", "3.7.1")))
needs_triton = pytest.mark.skipif(not FOLDER.exists(), reason="`make test` installs Triton, on Linux")
PATHS = ("step_attention", "packed_products")
launched = []
"""The name of each kernel that was launched in the latest `interpreted` block, outside graphs."""
_spans = []


@contextmanager
def interpreted(*, checked=False, large_tiles=False):
    """Turns the kernels on for the simulated devices. The self-check takes seconds, and runs only if `checked`.

    The interpreter's time goes by the number of programs, so whole models take `large_tiles`.
    """
    _install()
    tiles = {"_ONE_ROW": (1, 512, 64), "_FEW_ROWS": (16, 256, 128), "_MANY_ROWS": (64, 256, 128)} if large_tiles else {}
    with ExitStack() as stack:
        changes = [(TABLE, "sim", replace(TABLE["sim"], **dict.fromkeys(PATHS, True)))]
        changes += [(vars(self_check), "_checked", set() if checked else _Everything())]
        for names, name, value in changes + [(vars(products), *each) for each in tiles.items()]:
            stack.callback(names.__setitem__, name, names[name])
            names[name] = value
        launched.clear()
        yield


class _Everything(set):
    def __contains__(self, _):
        return True


@functools.cache
def _install():
    sys.path.insert(0, str(FOLDER))
    from triton.runtime import interpreter

    sys.path.pop(0)
    kernel, builder = interpreter.InterpretedFunction, interpreter.InterpreterBuilder
    kernel.run = functools.partialmethod(_launch, kernel.run)
    # The interpreter would patch the whole language again in each call of a function, which is most of its time.
    kernel.__call__ = lambda self, *args, **kwargs: _called(interpreter, self, args, kwargs)
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        setattr(builder, name, functools.partialmethod(_within_bounds, getattr(builder, name), mask_at))


def _called(interpreter, function, args, kwargs):
    if function.fn.__module__.startswith("triton") and len(_spans) == 1:
        _spans.append(interpreter._patch_lang(function.fn))
    return function.rewrite()(*args, **kwargs)


def _launch(kernel, run, *args, grid, warmup, **compilers_options):
    """Takes its turn on a stream as an operation does. The first tensor is written, and the others may be read."""
    tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
    (device,) = {each.device for each in tensors}
    assert device.index == torch.get_device_module(device).current_device(), "Triton launches on the current device"
    on_host = tree_map_only(torch.Tensor, lambda each: operations._on_host(each, each.untyped_storage()), args)

    def compute():
        _spans[:] = [np.array(sorted(_reachable(dict(zip(kernel.arg_names, on_host, strict=True)))))]
        with np.errstate(all="ignore"):
            run(kernel, *on_host, grid=grid, warmup=warmup)
        return []

    if (stream := streams.current[device.index]).capture is not None:
        stream.capture.add(compute, [], (0, 0))
        return
    written, *read = (each.untyped_storage().history for each in tensors)
    stream.launch(read, [written])
    launched.append(kernel.__name__)
    compute()


def _reachable(arguments):
    """Yields the start and end of each tensor that a kernel is given, and of each expert's parts."""

    def span(tensor, distance=0):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + distance, tensor.data_ptr() + distance + (last + 1) * tensor.itemsize

    yield from (span(each) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
    for distances in [] if arguments.get("distances") is None else arguments["distances"].tolist():
        yield from (span(part, 16 * each) for part, each in zip(arguments["parts"], distances, strict=True))


def _within_bounds(builder, access, mask_at, pointers, *others):
    """On a GPU, an access that is misaligned or outside its tensor can end the process."""
    addresses, size = pointers.data[others[mask_at].data].astype(np.int64), pointers.get_element_ty().itemsize
    starts, ends = _spans[0].T
    at = np.searchsorted(starts, addresses, "right") - 1
    assert (at >= 0).all() and (addresses + size <= np.maximum.accumulate(ends)[at]).all(), "outside its tensors"
    assert not (addresses % size).any(), "misaligned"
    return access(builder, pointers, *others)
