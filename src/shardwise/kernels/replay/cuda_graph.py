"""CUDA graphs, with which a decoding step costs one launch instead of many hundreds."""

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardwise.errors import first_line
from shardwise.kernels.replay.cpu_graph import Replay, Watch, Work, aten, is_repeatable, tensors_in
from shardwise.machine.capabilities import is_out_of_memory, side_stream
from shardwise.machine.process import setting

logger = logging.getLogger(__name__)

_TOLERANCE = 0.01
_turns = ContextVar[Callable[..., Tensor] | None]("turns", default=None)


def host_turn(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls a function in which the host takes part. A recorded step calls it again, between two of its graphs."""
    if (take := _turns.get()) is None:
        return function(*args)
    with _disable_current_modes(), setting(_turns, None):
        return take(function, *args)


def _without_host(operation: Any, args: Any, kwargs: Any) -> Any:
    """Refuses an operation that a graph cannot hold: it reads a device's numbers, or copies to or from the host."""
    result = operation(*args, **kwargs)
    used, made = tensors_in([*args, *kwargs.values()]), tensors_in(result)
    # A number on the host is passed to a kernel by value, unless it is being copied.
    scalars_count = operation.overloadpacket in (aten._to_copy, aten.copy_)
    on_host = any(each.is_cpu and (each.ndim or scalars_count) for each in (*used, *made))
    on_device = not all(each.is_cpu for each in (*used, *made))
    if on_device and (on_host or operation.overloadpacket is aten.lift_fresh or not is_repeatable(operation, used)):
        raise RuntimeError(f"the host takes part in {operation}")
    return result


class CudaGraphs:
    """Those of one model. They share their memory on each GPU, so a result holds until any of them runs again."""

    def __init__(self) -> None:
        self.latest: dict[torch.device, Any] = {}
        """Each device's last graph keeps their shared pool alive. A pool for each graph would stay reserved."""
        self._usable: bool | None = None
        """Unknown until a step has been watched."""

    def record(self, work: Work, fixed: Tensor) -> tuple[Tensor, Replay | None]:
        """As `cpu_graph.record`."""
        expected = None
        try:
            if self._usable is None:
                # A capture that fails leaves CUDA's random generator broken, so none is begun that would.
                with Watch(_without_host), setting(_turns, operator.call):
                    expected = work(fixed)
            if self._usable is not False:
                result, replay = self._capture(work, fixed)
                if expected is not None and not (result - expected).norm() <= _TOLERANCE * expected.norm():
                    raise RuntimeError("one gave other numbers than the plain step")
                self._usable = True
                return result, replay
        except RuntimeError as error:
            logger.warning("Decoding goes on without CUDA graphs, which is slower: %s", first_line(error))
            self.latest = dict.fromkeys(self.latest)  # A graph that was cut short has no pool to share.
            self._usable = None if is_out_of_memory(error) else False  # A step of another shape may have room.
        return work(fixed), None

    def release(self) -> None:
        """Gives back the graphs' memory, once their steps have been dropped. The next layout is watched again."""
        self._usable = self._usable and None
        while self.latest:
            torch.get_device_module(self.latest.popitem()[0]).empty_cache()

    def _capture(self, work: Work, fixed: Tensor) -> tuple[Tensor, Replay]:
        """Captures a graph for each stretch on one device between turns. That computes nothing, so each is then run."""
        steps, capturing, buffers = list[Replay](), ExitStack(), dict[object, Tensor]()
        current: torch.device | None = None

        def go_on(device: torch.device | None) -> None:
            """Ends any graph on another device, and begins one on this."""
            nonlocal current
            if current and current != device:
                capturing.close()
                steps[-1]()
            if device and current != device:
                module, earlier = torch.get_device_module(device), self.latest.get(device)
                graph = module.CUDAGraph()
                capturing.enter_context(module.stream(side_stream(device)))
                graph.capture_begin(earlier and earlier.pool(), capture_error_mode="thread_local")
                capturing.callback(self.latest.update, {device: graph})  # Freeing the last one sooner would spoil this.
                capturing.callback(graph.capture_end)
                steps.append(graph.replay)
            current = device

        def follow(operation: Any, args: Any, kwargs: Any) -> Any:
            named = {kwargs.get("device"), *(each.device for each in tensors_in([*args, *kwargs.values()]))}
            devices = [device for device in named if device and device.type != "cpu"]
            if devices[1:]:
                return turn(partial(operation, *args, **kwargs))
            go_on(devices[0] if devices and not operation.is_view else current)
            return operation(*args, **kwargs)

        def buffered(at: int, value: Any) -> Any:
            """All turns pass tensors of one shape through one buffer, so that a step does not keep each turn's."""
            if not isinstance(value, Tensor):
                return value
            go_on(value.device if at >= 0 else None)
            kind = at, value.shape, value.dtype, value.device
            return buffers.setdefault(kind, torch.empty_like(value)).copy_(value)

        def turn(function: Callable[..., Tensor], *args: Any) -> Tensor:
            """A copy between devices has no `args`, and keeps its own tensors."""
            given = [buffered(*each) for each in enumerate(args)]
            go_on(None)
            output: Tensor = buffered(-1, function(*given)) if args else function()
            steps.append(lambda: output.copy_(function(*given)))
            go_on(output.device if args else None)
            return output.clone() if args else output

        # A graph cannot use the allocator's cached blocks, nor free them once it has begun.
        torch.get_device_module(fixed.device).empty_cache()
        with capturing:
            with Watch(follow), setting(_turns, turn):
                result = work(fixed)
            go_on(None)
        return result, lambda: [step() for step in steps]
