"""Every operation checks its devices, takes its turn on a stream, and runs on the host tensors behind its arguments.

A simulated tensor is an ordinary tensor whose storage says "sim" and points into a host storage.
"""

import functools

import torch

from tests.support.simulated import generators, streams
from tests.support.simulated.clock import CLOCK, work_of
from tests.support.simulated.memory import Allocation

aten = torch.ops.aten
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
HOST = torch.device("cpu")

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", *_INDEXING}
_ALLOCATIONS = {"empty", "empty_strided"}
_READ_BY_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_set_storage = aten.set_.source_Storage_storage_offset.redispatch
_alias = aten.alias.default.redispatch


class _Blank(torch.Tensor):
    """The only way to get a tensor with a device index, on a back end that has no allocator."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return NotImplemented


@functools.cache
def _blank(index, dtype):
    with torch.inference_mode(False):
        return torch.Tensor._make_wrapper_subclass(_Blank, (0,), dtype=dtype, device=torch.device("sim", index))


def _bind(tensor, host_tensor, index):
    backing = host_tensor.untyped_storage()
    size = backing.nbytes()
    allocation = Allocation(index, size)
    storage = torch._C._construct_storage_from_data_pointer(backing.data_ptr(), tensor.device, size)
    storage.backing, storage.allocation, storage.flat = backing, allocation, {}
    storage.history = streams.History(streams.current[index])
    return _set_storage(ON_CPU, tensor, storage, host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride())


def _to_device(host_tensor, index):
    return _bind(_alias(ON_CPU, _blank(index, host_tensor.dtype)), host_tensor, index)


def _on_host(tensor, storage):
    if (flat := storage.flat.get(tensor.dtype)) is None:
        with torch.inference_mode(False):
            flat = storage.flat[tensor.dtype] = torch.empty(0, dtype=tensor.dtype, device=HOST).set_(storage.backing)
    host = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data
    return host.conj() if tensor.is_conj() else host


def _histogram(values, *args, **kwargs):
    """A GPU counts integers too, and a CPU does not."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


class Kernel:
    def __init__(self, operation):
        self.operation, name, schema = operation, operation.overloadpacket.__name__, operation._schema.arguments
        self.name, self.names = name, [argument.name for argument in schema]
        self.written = {argument.name for argument in schema if argument.is_write}
        self.takes_tensor = {argument.name for argument in schema if str(argument.type) == "Tensor"}
        self.indexes, self.allocates = name in _INDEXING, name in _ALLOCATIONS
        self.takes_scalars = name in _TAKE_HOST_SCALARS or torch.Tag.pointwise in operation.tags
        self.draws = torch.Tag.nondeterministic_seeded in operation.tags
        self.waits = not self.indexes and not _READ_BY_THE_HOST.isdisjoint(operation.tags)

    def __call__(self, *args, **kwargs):
        devices, reads, writes, originals, resizable = set(), [], [], {}, []
        run, waits = _histogram if self.operation is aten.histc.default else self.operation, self.waits

        def on_host(name, value):
            nonlocal run, waits
            if not isinstance(value, torch.Tensor):
                if (
                    name in self.takes_tensor
                ):  # a number that torch wrapped arrives unwrapped, and needs another overload
                    run = self.operation.overloadpacket
                return value
            is_index = self.indexes and name == "indices"
            waits = waits or (is_index and (value.is_cpu or value.dtype is torch.bool))
            if value.is_cpu or value.is_meta:  # as with CUDA, only scalars and advanced indices may stay on the host
                if name in self.written or not (is_index or (self.takes_scalars and not value.ndim)):
                    devices.add(-1)
                return value
            storage = value.untyped_storage()
            host = _on_host(value, storage)
            devices.add(value.device.index)
            originals[id(host)] = value
            (writes if name in self.written else reads).append(storage.history)
            if name in self.written:
                resizable.append((value, host))
            return host

        args = [_mapped(on_host, name, value) for name, value in zip(self.names, args, strict=False)]
        kwargs = {name: _mapped(on_host, name, value) for name, value in kwargs.items()}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {self.operation}, found {devices}")
        if device := kwargs.get("device"):
            devices, kwargs["device"] = {device.index or 0}, HOST
        stream = streams.current[index := devices.pop()]
        if waits:
            stream.synchronize()
        if self.draws:
            run = generators.drawing_on(index)(run)
        if stream.capture is not None:
            stream.capture.overwritten += [(host, host.clone()) for _, host in resizable if host.numel()]
        result = run(*args, **kwargs)
        work = work_of(self.name, _tensors(args), _tensors(result))
        if stream.capture is not None and not self.allocates:
            made = [at for at, tensor in enumerate(_tensors(result)) if id(tensor) not in originals]
            again = functools.partial(run, *args, **kwargs)
            stream.capture.add(lambda: _picked(again(), made), _picked(result, made), work)
        elif not self.allocates:
            stream.launch(reads, writes, CLOCK.seconds(index, *work))
        for tensor, host in resizable:
            if tensor.shape != host.shape:
                _bind(tensor, host, index)
        return _on_device(result, originals, index)


def _mapped(function, name, value):
    return [function(name, each) for each in value] if isinstance(value, list | tuple) else function(name, value)


def _picked(result, places):
    tensors = _tensors(result)
    return [tensors[at] for at in places]


def _on_device(value, originals, index):
    if isinstance(value, list | tuple):
        return type(value)(_on_device(each, originals, index) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    return originals[id(value)] if id(value) in originals else _to_device(value, index)


def copy(source, target, non_blocking=False):
    ends = [None if each.is_cpu else each.untyped_storage() for each in (source, target)]
    host_source, host_target = (
        each if storage is None else _on_host(each, storage)
        for each, storage in zip((source, target), ends, strict=True)
    )
    sender, *others = [streams.current[each.device.index] for each in (source, target) if not each.is_cpu]
    receiver = others[0] if others else sender
    if sender.capture is not None and sender is receiver and others:
        sender.capture.add(lambda: [host_target.copy_(host_source)][:0], [], (0, 2 * target.nbytes))
    else:
        sender.wait_stream(receiver)  # between devices, torch makes each stream wait for the other
        is_local, speeds = source.device == target.device, CLOCK.speeds[sender.index]
        seconds = target.nbytes / (speeds.memory / 2 if is_local else speeds.link)
        sender.launch(*([] if storage is None else [storage.history] for storage in ends), seconds, computes=is_local)
        receiver.wait_stream(sender)
    if source.is_cpu:
        streams.counts.bytes_to_device += source.nbytes
    if target.is_cpu:
        streams.counts.bytes_to_host += source.nbytes
    if source.is_cpu and non_blocking and sender.capture is None:
        streams.copy_in_background(sender, source)
    elif target.is_cpu and non_blocking and sender.capture is None and streams.is_page_locked(target):
        streams.receive_in_background(sender, target, host_source)
        return target
    elif not others:
        sender.synchronize()
    host_target.copy_(host_source)
    return target


class FusedAttention(torch.autograd.Function):
    """Like a GPU's kernel, it keeps no attention weights on the device, even with dropout."""

    @staticmethod
    def forward(ctx, query, key, value, bias, dropout, causal, scale):
        ctx.settings, ctx.random_state = (dropout, causal), generators.GENERATORS[query.device.index].get_state()
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, bias)
        return _attention(query, key, value, bias, dropout, causal, scale=scale)

    @staticmethod
    def backward(ctx, grad):
        inputs = [None if each is None else _on_host(each, each.untyped_storage()) for each in ctx.saved_tensors]
        wanted = [each.requires_grad_() for each, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed]
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.random_state)
            output = aten._scaled_dot_product_attention_math(*inputs, *ctx.settings, scale=ctx.scale)[0]
            gradients = iter(torch.autograd.grad(output, wanted, _on_host(grad, grad.untyped_storage())))
        operations, size = work_of("scaled_dot_product_attention", inputs[:3], [output])
        streams.current[index := grad.device.index].launch([], [], CLOCK.seconds(index, 2.5 * operations, 2 * size))
        return tuple(
            _to_device(next(gradients), grad.device.index) if needed else None for needed in ctx.needs_input_grad
        )


_attention = Kernel(aten.scaled_dot_product_attention.default)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None):
    streams.counts.attention_calls += 1
    return FusedAttention.apply(query, key, value, attn_mask, dropout_p, is_causal, scale)


_flash = Kernel(aten._scaled_dot_product_flash_attention_for_cpu.default)


def flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    """torch's operation, with the demands of its kernel, which aligns a causal mask otherwise than the CPU's does."""
    streams.counts.attention_calls += 1
    assert query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2 and query.shape[-1] % 8 == 0
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    assert not is_causal or query.shape[2] == key.shape[2]
    out, sums = _flash(query, key, value, dropout_p, is_causal, scale=scale)
    unused = out.new_empty(0)
    return out, sums, unused, unused, query.shape[2], key.shape[2], unused, unused, unused


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    """torch's, with the demands of its kernel. A causal mask is aligned at the last query and key."""
    streams.counts.attention_calls += 1
    assert query.dtype.itemsize == 2 and window_size == (-1, 0) and (enable_gqa or query.shape[1] == key.shape[1])
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and cu_seq_q.device == cu_seq_k.device == query.device
    queries, keys = (_on_host(each, each.untyped_storage()).diff().tolist() for each in (cu_seq_q, cu_seq_k))
    assert (max(queries), max(keys)) == (max_q, max_k)
    outputs = []
    for parts in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        q, k, v = (each.repeat_interleave(query.shape[1] // each.shape[1], 1).transpose(0, 1)[None] for each in parts)
        whole = torch.nn.functional.pad(q, (0, 0, k.shape[2] - q.shape[2], 0))
        outputs.append(FusedAttention.apply(whole, k, v, None, 0.0, True, scale)[0, :, -q.shape[2] :].transpose(0, 1))
    return torch.cat(outputs)
