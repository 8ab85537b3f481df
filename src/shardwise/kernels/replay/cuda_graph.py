"""CUDA graphs, with which a decoding step costs one launch instead of many hundreds."""

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwise.errors import first_line
from shardwise.kernels.replay.cpu_graph import Replay, copying_to, is_repeatable, tensors_in
from shardwise.machine.capabilities import is_out_of_memory, side_stream

logger = logging.getLogger(__name__)

aten = torch.ops.aten
Result = TypeVar("Result")
_TOLERANCE = 0.01
_Turn = Callable[[Callable[[], Any]], Any]
_turns = ContextVar[_Turn | None]("turns", default=None)


def host_turn(function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function in which the host takes part. A recorded step calls it again, between two of its graphs."""
    if (take := _turns.get()) is None:
        return function(*args)
    with _disable_current_modes():
        result: Result = _with_turns(None, take, partial(function, *args))
    return result


def _with_turns(take: _Turn | None, function: Callable[[Any], Result], argument: Any) -> Result:
    token = _turns.set(take)
    try:
        return function(argument)
    finally:
        _turns.reset(token)


class _Watch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against the compiler would import it


class _HostWatch(_Watch):
    """Notes an operation that a graph cannot hold: one that reads a device's numbers, or copies to or from the host."""

    operation: object = None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        used, made = tensors_in([*args, *(kwargs or {}).values()]), tensors_in(result)
        # A number on the host is passed to a kernel by value, unless it is being copied.
        scalars_count = operation.overloadpacket in (aten._to_copy, aten.copy_)
        on_host = any(each.is_cpu and (each.ndim or scalars_count) for each in (*used, *made))
        on_device = not all(each.is_cpu for each in (*used, *made))
        if on_device and (on_host or operation.overloadpacket is aten.lift_fresh or not is_repeatable(operation, used)):
            self.operation = operation
        return result


class _Recording(_Watch):
    """A step's graphs: one for each stretch on one device. Capturing computes nothing, so each is run as it ends."""

    def __init__(self, latest: dict[torch.device, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.latest, self._steps, self.capturing = dict(latest), list[Replay](), ExitStack()
        self._device: torch.device | None = None

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = {kwargs.get("device"), *(each.device for each in tensors_in([*args, *kwargs.values()]))}
        devices = [device for device in named if device and device.type != "cpu"]
        if devices[1:]:
            return self.turn(partial(operation, *args, **kwargs))
        if devices and devices[0] != self._device and not operation.is_view:
            self.end()
            self._begin(devices[0])
        return operation(*args, **kwargs)

    def _begin(self, device: torch.device) -> None:
        module, earlier = torch.get_device_module(device), self.latest.get(device)
        self._device, self.latest[device] = device, (graph := module.CUDAGraph())
        self.capturing.enter_context(module.stream(side_stream(device)))
        graph.capture_begin(earlier and earlier.pool(), capture_error_mode="thread_local")
        self.capturing.callback(graph.capture_end)

    def end(self) -> None:
        self.capturing.close()
        if self._device:
            self._steps.append(self.latest[self._device].replay)
            self._steps[-1]()
        self._device = None

    def turn(self, function: Callable[[], Any]) -> Any:
        self.end()
        result = function()
        self._steps.append(partial(copying_to, tensors_in(result), function))
        return result

    def __call__(self) -> None:
        for step in self._steps:
            step()


class CudaGraphs:
    """Those of one model. They share their memory on each GPU, so a result holds until any of them runs again."""

    def __init__(self) -> None:
        self.latest: dict[torch.device, Any] = {}
        """Each device's last graph keeps their shared pool alive. A pool for each graph would stay reserved."""
        self._usable: bool | None = None
        """Unknown until a step has been watched."""

    def record(self, work: Callable[[Tensor], Tensor], fixed: Tensor) -> tuple[Tensor, Replay | None]:
        """As `cpu_graph.record`."""
        expected = None
        if self._usable is None:
            # A capture that fails leaves CUDA's random generator broken, so none is begun that would.
            with _HostWatch() as watch:  # type: ignore[no-untyped-call]
                result = _with_turns(operator.call, work, fixed)
            self._usable = watch.operation is None
            if not self._usable:
                logger.warning("Decoding goes on without CUDA graphs, as the host takes part in %s.", watch.operation)
                return result, None
            expected = result
        if self._usable:
            try:
                result, replay = self._capture(work, fixed)
            except RuntimeError as error:
                logger.warning("Decoding goes on without CUDA graphs, which is slower: %s", first_line(error))
                self._usable = is_out_of_memory(error)  # A step of another shape may have room.
            else:
                if expected is None or (result - expected).norm() <= _TOLERANCE * expected.norm():
                    return result, replay
                logger.warning("Decoding goes on without CUDA graphs, as one gave other numbers than the plain step.")
                self._usable = False
        return work(fixed), None

    def release(self) -> None:
        """Give the pool back. No graph may be replayed after this."""
        while self.latest:
            torch.get_device_module(self.latest.popitem()[0]).empty_cache()

    def _capture(self, work: Callable[[Tensor], Tensor], fixed: Tensor) -> tuple[Tensor, Replay]:
        # A graph cannot use the allocator's cached blocks, nor free them once it has begun.
        torch.get_device_module(fixed.device).empty_cache()
        with _Recording(self.latest) as recording, recording.capturing:
            result = _with_turns(recording.turn, work, fixed)
            recording.end()
        self.latest = recording.latest
        return result, recording
