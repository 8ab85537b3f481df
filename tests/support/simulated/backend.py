"""Registers `sim` with torch, and gives it a GPU's row in the table of capabilities."""

import contextlib
import ctypes
import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import torch
from torch.nn.attention import varlen
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from shardwise.layouts.self_check import CHECKS, check_device_kernels
from shardwise.machine.capabilities import GPU, TABLE
from tests.support.simulated import generators, graphs, operations, streams
from tests.support.simulated.memory import MEMORIES, TOTAL, empty_caches


class _DeviceModule(_DummyBackendModule):
    """The part of `torch.cuda` that torch and we use."""

    Stream, Event, CUDAGraph, stream = streams.Stream, streams.Event, graphs.Graph, staticmethod(streams.using)
    with_bfloat16: ClassVar[set[int]] = set()
    _current = 0

    def device_count(self):
        return len(MEMORIES)

    def current_device(self):
        return self._current

    @contextlib.contextmanager
    def device(self, device):
        before, self._current = self._current, device if isinstance(device, int) else torch.device(device).index
        try:
            yield
        finally:
            self._current = before

    def current_stream(self, device):
        return streams.current[device.index]

    def is_bf16_supported(self, including_emulation):
        return self._current in self.with_bfloat16

    def empty_cache(self):
        empty_caches()

    def memory_allocated(self, device):
        return MEMORIES[torch.device(device).index].live

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=TOTAL)

    def get_per_process_memory_fraction(self, device):
        return MEMORIES[torch.device(device).index].fraction

    def set_per_process_memory_fraction(self, fraction, device):
        assert isinstance(fraction, float) and 0 <= fraction <= 1
        MEMORIES[torch.device(device).index].fraction = fraction

    def manual_seed(self, seed):
        generators.GENERATORS[self._current].manual_seed(seed)

    def _generator(self, device):
        index = None if device is None else torch.device(device).index
        return generators.GENERATORS[self._current if index is None else index]

    def get_rng_state(self, device=None):
        return self._generator(device).get_state()

    def set_rng_state(self, state, device=None):
        self._generator(device).set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_swallowed = []
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        # C++ destructors call this while an error unwinds, and letting it out here would abort the process.
        try:
            _raise_pending_error()
        except BaseException as error:
            _swallowed.append(error)
        return _DEVICE_TYPE


def _backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
    try:
        return run(*args, **kwargs)
    except Exception as error:
        raise (_swallowed.pop() if _swallowed else error) from None


_libraries = []
"""Their kernels stay registered only while they live."""


def install():
    import tests.support.quantised  # noqa: F401 (bitsandbytes' operations must exist by now)

    _setup_privateuseone_for_python_backend("sim", _DeviceModule(), device_guard=_Guard())
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "bitsandbytes", "_")}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if namespace == "bitsandbytes" or (namespace == "aten" and has("CPU") and not has("CompositeImplicitAutograd")):
            name, _, overload = name.partition(".")
            operation = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            is_view = operation.is_view or name in ("set_", "_unsafe_view")
            kernel = (
                functools.partial(operation.redispatch, operations.ON_CPU) if is_view else operations.Kernel(operation)
            )
            libraries[namespace].impl(operation, kernel, "PrivateUse1")
    for operation in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        libraries["aten"].impl(operation, operations.Kernel(operation), "PrivateUse1")
    libraries["aten"].impl("_copy_from", operations.copy, "PrivateUse1")
    # torch would resolve a lazy conjugate by a copy, which comes back here without end.
    libraries["aten"].impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        libraries["aten"].impl("scaled_dot_product_attention", operations.attention, key)
    libraries["aten"].impl("_scaled_dot_product_flash_attention", operations.flash_attention, "PrivateUse1")
    libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries.extend(libraries.values())
    torch.autograd._engine_run_backward = _backward
    torch.autograd.set_multithreading_enabled(False)
    # They have no libraries or workspaces, whose allowances would dwarf a tiny model's.
    sizes = dict.fromkeys(("workspace_bytes", "graph_bytes", "host_library_bytes"), 0)
    pinning = {"allocate_pinned": streams.allocate_pinned, "page_locked": streams.page_locked}
    # Triton's interpreter is slow, so only the tests that ask for its kernels get them. The others take the fallbacks.
    interpreted = {"step_attention": False, "packed_products": False}
    TABLE["sim"] = replace(TABLE[GPU], collectives=None, **pinning, **sizes, **interpreted)
    varlen.varlen_attn = operations.varlen_attn
    with mock.patch.object(_DeviceModule, "with_bfloat16", range(len(MEMORIES))):
        for index in range(len(MEMORIES)):  # now, so that no test counts these operations
            check_device_kernels(f"sim:{index}")
    assert all(getattr(TABLE["sim"], name) for name in CHECKS.keys() - interpreted)
