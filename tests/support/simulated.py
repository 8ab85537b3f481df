"""Four simulated accelerators, `sim:0` to `sim:3`, whose memory is really the host's.

They compute real numbers, refuse to mix devices as CUDA does, and count their bytes. Importing this module
makes `sim` the accelerator of the whole process, so tests reach it through the `simulator` fixture, which
has a process of its own. It rests on private interfaces of the torch version in constraints.txt.
"""

import contextlib
import ctypes
import functools
import weakref
from dataclasses import dataclass

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass
class Memory:
    live: int = 0
    peak: int = 0
    capacity: float = float("inf")

    def take(self, size):
        if self.live + size > self.capacity:
            raise torch.OutOfMemoryError(f"{size} bytes asked for, with {self.live} of {self.capacity} in use")
        self.live += size
        self.peak = max(self.peak, self.live)

    def give_back(self, size):
        self.live -= size


memories = {f"sim:{index}": Memory() for index in range(4)}


def reset(capacities=None):
    for name, memory in memories.items():
        memory.peak = memory.live
        memory.capacity = memory.live + (capacities or {}).get(name, float("inf"))


# A simulated tensor is an ordinary tensor whose storage says "sim" and points into a host storage.


class _Blank(torch.Tensor):
    """The only way to get a tensor with a device index, on a back end that has no allocator."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return NotImplemented


def _bind(tensor, host_tensor):
    storage, backing = tensor.untyped_storage(), host_tensor.untyped_storage()
    if getattr(storage, "backing", None) is not backing or storage.nbytes() != backing.nbytes():
        memory, size = memories[str(tensor.device)], backing.nbytes()
        memory.take(size)
        storage = torch._C._construct_storage_from_data_pointer(backing.data_ptr(), tensor.device, size)
        storage.backing = backing
        weakref.finalize(storage, memory.give_back, size)
    layout = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, tensor, storage, *layout)


def _to_device(host_tensor, device):
    device = torch.device("sim", device.index or 0)
    blank = torch.Tensor._make_wrapper_subclass(_Blank, (0,), dtype=host_tensor.dtype, device=device)
    return _bind(aten.alias.default.redispatch(ON_CPU, blank), host_tensor)


def _on_host(tensor):
    if tensor.is_cpu or tensor.is_meta:
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage().backing, *layout)


# Every operation checks its devices, and runs on the host tensors behind its arguments.

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", *_INDEXING}


def _tensors(values):
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _signature(operation):
    """The names of all its arguments, of those that it writes to, and of those that are tensors."""
    schema = operation._schema.arguments
    written, tensors = [a.name for a in schema if a.is_write], [a.name for a in schema if str(a.type) == "Tensor"]
    return [a.name for a in schema], written, tensors


def _common_device(operation, arguments, written):
    """As with CUDA, only scalars and advanced indices may stay on the host."""
    name = operation.overloadpacket.__name__
    scalars_ok = name in _TAKE_HOST_SCALARS or torch.Tag.pointwise in operation.tags
    devices = {tensor.device for tensor in written}
    for argument, value in arguments.items():
        indices = argument == "indices" and name in _INDEXING
        devices |= {t.device for t in _tensors(value) if not (t.is_cpu and (indices or (scalars_ok and not t.ndim)))}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device in {operation}, found {devices}")
    return arguments.get("device") or devices.pop()


def _simulate(operation, *args, **kwargs):
    names, writes, takes_tensor = _signature(operation)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    written = _tensors([arguments.get(name) for name in writes])
    device = _common_device(operation, arguments, written)
    hosts = {id(tensor): (tensor, _on_host(tensor)) for tensor in _tensors(list(arguments.values()))}
    args, values = _mapped(lambda tensor: hosts[id(tensor)][1], (args, list(kwargs.values())))
    kwargs = dict(zip(kwargs, values, strict=True))
    if kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    # A number that torch wrapped as a tensor arrives unwrapped, and needs the overload that takes numbers.
    unwrapped = any(isinstance(arguments.get(name), int | float) for name in takes_tensor)
    result = (operation.overloadpacket if unwrapped else operation)(*args, **kwargs)
    for tensor in written:  # it may have been resized
        _bind(tensor, hosts[id(tensor)][1])
    originals = {id(host): tensor for tensor, host in hosts.values()}
    return _mapped(lambda t: originals[id(t)] if id(t) in originals else _to_device(t, device), result)


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


# The back end itself.


class _DeviceModule(_DummyBackendModule):
    def device_count(self):
        return len(memories)

    def device(self, _device):
        return contextlib.nullcontext()

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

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


def _install():
    _setup_privateuseone_for_python_backend("sim", _DeviceModule(), device_guard=_Guard())
    operations, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if qualified.startswith("aten::") and has("CPU") and not has("CompositeImplicitAutograd"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            operation = getattr(getattr(aten, name), overload or "default")
            is_view = operation.is_view or name in ("set_", "_unsafe_view")
            kernel = (operation.redispatch, ON_CPU) if is_view else (_simulate, operation)
            operations.impl(operation, functools.partial(*kernel), "PrivateUse1")
    operations.impl("_copy_from", _copy, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.autograd._engine_run_backward = _backward
    torch.autograd.set_multithreading_enabled(False)
    return operations, fallbacks  # their kernels stay registered only while they live


_libraries = _install()
