"""Records the operations and kernel calls that some code runs on the CPU, and replays them without its Python.

Like a CUDA graph, a `CpuGraph` works on fixed buffers, and Python scalars keep the values they had when recorded.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ParamSpec, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwise.machine.process import setting
from shardwise.sizes import MIB

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Replay = Callable[[], object]
Work = Callable[[Tensor], Tensor]

MOST_BYTES = 32 * MIB
"""The limit on a graph's buffers. In a step that needs more, Python's overhead is too small to matter."""

recording: ContextVar["CpuGraph | None"] = ContextVar("recording", default=None)

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


def record(work: Work, fixed: Tensor, lower: Callable[..., Iterable[Replay]]) -> tuple[Tensor, Replay | None]:
    """Run `work(fixed)`, and return its result with a replay function, or with None if it cannot be replayed.

    The replay overwrites that result, computing from whatever `fixed` holds at that time.
    `lower` turns the recorded steps into the calls that a replay makes.
    """
    graph = CpuGraph()
    with setting(recording, graph), Watch(graph.run):
        result = work(fixed)
    return result, partial(_play, list(lower(graph.steps_after(fixed)))) if graph.usable else None


def _play(steps: Sequence[Replay]) -> None:
    for step in steps:
        step()


def untraced(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call a function. A graph does not look inside it, and calls it again in each replay."""
    if (graph := recording.get()) is None:
        return function(*args, **kwargs)
    result: Result = graph.call(partial(function, *args, **kwargs))
    return result


@dataclass(frozen=True)
class Step:
    run: Replay
    reads: set[int] | None = None
    """The ids of the storages that it reads. None if they are unknown, so that the step is always replayed."""
    writes: Sequence[int] = ()
    call: tuple[Any, Sequence[Any], dict[str, Any], Tensor] | None = None
    """If it is one of torch's operations, this has it, its arguments, and the buffer that takes its only result."""


class Watch(TorchDispatchMode):
    """Has a function run each of torch's operations."""

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard against dynamo would import it, which is slow

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(operation, args, kwargs or {})


class CpuGraph:
    """Records the operations that compute. Views are skipped, because a view of a fixed buffer stays valid."""

    def __init__(self) -> None:
        self.usable, self._bytes = True, 0
        self._steps: list[Step] = []
        self._buffers: dict[int, Tensor] = {}
        self._changing: set[int] = set()
        """The buffers that are written after the operation that made them."""
        self.scratch = cache(partial(torch.empty, dtype=torch.float32, device="cpu"))
        """Gives kernels room that they need only during a call. Those that ask for the same size share it."""

    def steps_after(self, fixed: Tensor) -> list[Step]:
        """The steps whose results depend on this input. Constants, such as masks and position biases, are left out."""
        changing, kept = self._changing | {_storage(fixed)}, []
        for step in self._steps:
            if step.reads is None or not changing.isdisjoint((*step.reads, *step.writes)):
                changing.update(step.writes)
                kept.append(step)
        return kept

    def add(self, step: Replay) -> None:
        """Record a C kernel's call. It may write only to tensors from `torch.empty` and the like."""
        if self.usable:
            self._steps.append(Step(step))

    def call(self, function: Callable[[], Any]) -> Any:
        with setting(recording, None), _disable_current_modes():
            result = function()
        if self.usable:
            made = tensors_in(result)
            self._steps.append(Step(partial(_copying_to, made, function), None, self._keep(made)))
        return result

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operation(*args, **kwargs)
        if self.usable and not _is_view(operation, args, result):
            self._record(operation, args, kwargs, result)
        if not self.usable:
            self._steps.clear()
            self._buffers.clear()
        return result

    def _record(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        used, made = tensors_in([*args, *kwargs.values()]), tensors_in(result)
        if not (made and all(map(is_plain, made)) and is_repeatable(operation, used)):
            self.usable = False
            return
        reads, writes = {_storage(each) for each in used if is_plain(each)}, list(map(_storage, made))
        again = partial(operation._op, *args, **kwargs)
        call = (operation, args, kwargs, made[0]) if len(made) == 1 else None
        if operation._schema.is_mutable:
            self.usable = self._buffers.keys() >= set(writes)  # a replay would not reset any other tensor
            self._changing.update(writes)
            self._steps.append(Step(again, call=call))
        elif operation.overloadpacket in _ALLOCATIONS:
            self._changing.update(self._keep(made))
        elif not reads.issuperset(writes):
            with_out = len(made) == 1 and all(map(is_plain, used)) and _with_out(operation)
            run = partial(with_out._op, *args, **kwargs, out=made[0]) if with_out else partial(_copying_to, made, again)
            self._steps.append(Step(run, reads, self._keep(made), call))

    def _keep(self, made: Sequence[Tensor]) -> list[int]:
        self._buffers |= {_storage(each): each for each in made}
        self._bytes += sum(each.untyped_storage().nbytes() for each in made)
        self.usable &= self._bytes <= MOST_BYTES
        return list(map(_storage, made))


def is_repeatable(operation: Any, used: Sequence[Tensor]) -> bool:
    if operation is aten.index.Tensor:
        return all(index.dtype is not torch.bool for index in used[1:])
    return _UNREPEATABLE.isdisjoint(operation.tags)


def _is_view(operation: Any, args: Any, result: Any) -> bool:
    """Whether the result aliases the input. In inference mode `reshape` and `to` count as views even if they copy."""
    if not (operation.is_view and is_plain(args[0])):
        return False
    return all(_storage(each) == _storage(args[0]) for each in tensors_in(result))


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    return type(tensor) in (Tensor, nn.Parameter)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _copying_to(buffers: Sequence[Tensor], function: Callable[[], Any]) -> None:
    for buffer, fresh in zip(buffers, tensors_in(function()), strict=True):
        buffer.copy_(fresh)


@cache
def _with_out(operation: Any) -> Any:
    """The overload that takes the same arguments and `out`, if there is one."""

    def takes(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads())
    return next((each for each in overloads if takes(each) == [*takes(operation), ("out", "Tensor")]), None)
