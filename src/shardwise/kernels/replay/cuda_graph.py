"""CUDA graphs, with which a decoding step costs one launch instead of many hundreds."""

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwise.errors import first_line
from shardwise.kernels.replay.cpu_graph import CpuGraph, Replay, Work, aten, is_repeatable, tensors_in
from shardwise.machine.capabilities import is_out_of_memory

logger = logging.getLogger(__name__)

_TOLERANCE = 0.01
_turns = ContextVar[Callable[..., Tensor] | None]("turns", default=None)


def host_turn(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls a function in which the host takes part. A recorded step calls it again, between two of its graphs."""
    if (take := _turns.get()) is None:
        return function(*args)
    with _disable_current_modes():
        return _with_turns(None, take, function, *args)


def _with_turns(take: Callable[..., Tensor] | None, function: Callable[..., Tensor], *args: Any) -> Tensor:
    (context := copy_context()).run(_turns.set, take)
    return context.run(function, *args)


class _HostWatch(TorchDispatchMode):
    """Refuses an operation that a graph cannot hold: it reads a device's numbers, or copies to or from the host."""

    _should_skip_dynamo = CpuGraph._should_skip_dynamo

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        used, made = tensors_in([*args, *(kwargs or {}).values()]), tensors_in(result)
        # A number on the host is passed to a kernel by value, unless it is being copied.
        scalars_count = operation.overloadpacket in (aten._to_copy, aten.copy_)
        on_host = any(each.is_cpu and (each.ndim or scalars_count) for each in (*used, *made))
        on_device = not all(each.is_cpu for each in (*used, *made))
        if on_device and (on_host or operation.overloadpacket is aten.lift_fresh or not is_repeatable(operation, used)):
            raise RuntimeError(f"the host takes part in {operation}")
        return result


class CudaGraphs:
    """Those of one model on one GPU. They share their memory, so a result holds until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device)
        self._latest: Any = None
        """The last graph, which keeps their shared memory pool alive. A pool for each graph would stay reserved."""
        self._usable: bool | None = None
        """Unknown until a step has been watched."""

    def record(self, work: Work, fixed: Tensor) -> tuple[Tensor, Replay | None]:
        """As `cpu_graph.record`."""
        expected = None
        try:
            if self._usable is None:
                # A capture that fails leaves CUDA's random generator broken, so none is begun that would.
                with _HostWatch():  # type: ignore[no-untyped-call]
                    expected = _with_turns(operator.call, work, fixed)
            if self._usable is not False:
                result, replay = self._capture(work, fixed)
                if expected is not None and not (result - expected).norm() <= _TOLERANCE * expected.norm():
                    raise RuntimeError("one gave other numbers than the plain step")
                self._usable = True
                return result, replay
        except RuntimeError as error:
            logger.warning("Decoding goes on without CUDA graphs, which is slower: %s", first_line(error))
            self._latest = None  # A graph that was cut short has no pool to share.
            self._usable = None if is_out_of_memory(error) else False  # A step of another shape may have room.
        return work(fixed), None

    def release(self) -> None:
        """Gives back the graphs' memory, once their steps have been dropped. The next layout is watched again."""
        self._latest, self._usable = None, self._usable and None
        self._module.empty_cache()

    def _capture(self, work: Work, fixed: Tensor) -> tuple[Tensor, Replay]:
        """Captures a graph for each stretch between the host's turns. That computes nothing, so each is then run."""
        steps, capturing, buffers = list[Replay](), ExitStack(), dict[object, Tensor]()

        def begin() -> None:
            graph, pool = self._module.CUDAGraph(), self._latest.pool() if self._latest else None
            capturing.enter_context(self._module.stream(self._stream))
            graph.capture_begin(pool, capture_error_mode="thread_local")
            capturing.callback(setattr, self, "_latest", graph)  # Freeing the last graph sooner would spoil this one.
            capturing.callback(graph.capture_end)
            steps.append(graph.replay)

        def end() -> None:
            capturing.close()
            steps[-1]()

        def buffered(at: int, value: Any) -> Any:
            """All turns pass tensors of one shape through one buffer, so that a step does not keep each turn's."""
            if not isinstance(value, Tensor):
                return value
            return buffers.setdefault((at, value.shape, value.dtype), torch.empty_like(value)).copy_(value)

        def turn(function: Callable[..., Tensor], *args: Any) -> Tensor:
            given = [buffered(*each) for each in enumerate(args)]
            end()
            output: Tensor = buffered(-1, function(*given))
            steps.append(lambda: output.copy_(function(*given)))
            begin()
            return output.clone()

        self._module.empty_cache()  # A graph cannot use the allocator's cached blocks, nor free them once it has begun.
        with capturing:
            begin()
            result = _with_turns(turn, work, fixed)
            end()
        return result, lambda: [step() for step in steps]
