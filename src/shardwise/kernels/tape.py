"""Records the operations and kernels that some code runs, to run them again on the same buffers without that code."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_FROM_THE_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNREPEATABLE = {*_FROM_THE_DATA, torch.Tag.inplace_view}


def live(function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Call a function. A tape does not look inside it, and calls it again in each replay, with that replay's inputs."""
    tape = recording.get()
    if tape is None:
        return function(*args, **kwargs)
    result: Result = tape.call(partial(function, **kwargs), args)
    return result


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against the compiler would import it


class HostWatch(_Mode):
    """Notes whether some code would make the host wait for a device's numbers."""

    needed = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in (aten.index.Tensor, aten.index_put_.default):
            self.needed |= any(index.dtype is torch.bool for index in _tensors(args[1]))
        else:
            self.needed |= not _FROM_THE_DATA.isdisjoint(operation.tags)
        return operation(*args, **(kwargs or {}))


class Tape(_Mode):
    """Views of fixed buffers never change, so only what computes is kept."""

    def __init__(self, inputs: Sequence[Any], constants: Iterable[Tensor], most_bytes: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs = [each.clone() if isinstance(each, Tensor) else each for each in inputs]
        """To run the code on. A replay copies its own into the tensors that are computed with."""
        self.usable, self.nbytes = True, 0
        self.signature: list[Hashable] = []
        """All that was baked in, except which constants were used."""
        self._most_bytes, self._steps = most_bytes, list[Callable[[], object]]()
        self._latest, self._read = list(self.inputs), set[int]()
        self._places = {id(each): at for at, each in enumerate(self.inputs) if not _is_simple(each)}
        self._sources = {_storage(each): at for at, each in enumerate(self.inputs) if isinstance(each, Tensor)}
        self._constants = {_storage(each) for each in constants if _is_plain(each)}
        self._buffers: dict[int, tuple[int, Tensor]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = recording.set(self)
        try:
            with self:
                yield
        finally:
            recording.reset(token)

    def accepts(self, inputs: Sequence[Any]) -> bool:
        for at, (new, old) in enumerate(zip(inputs, self.inputs, strict=True)):
            if type(new) is not type(old) or (_is_simple(old) and new != old):
                return False
            if at in self._read and (new.shape != old.shape or new.dtype is not old.dtype):
                return False
        return True

    def replay(self, inputs: Sequence[Any]) -> None:
        self._latest[:] = inputs
        for at in self._read:
            self.inputs[at].copy_(inputs[at])
        for step in self._steps:
            step()

    def latest(self, value: Any) -> Any:
        """What the latest replay has in place of a value from the recording."""
        return self._latest[self._places[id(value)]] if id(value) in self._places else value

    def note_result(self, value: Any) -> None:
        self.signature.append(self._places[id(value)] if id(value) in self._places else self._describe(value))

    def add(self, name: Hashable, step: Callable[[], object], arguments: Sequence[Any]) -> None:
        """The first tensor must be known. Our own functions' other arguments are weights that we hold."""
        self.usable &= all(map(self._knows, _tensors(arguments)[:1]))
        self.signature.append((name, self._describe(arguments)))
        self._steps.append(step)

    def call(self, function: Any, args: Sequence[Any]) -> Any:
        token = recording.set(None)
        try:
            with _disable_current_modes():
                result = function(*args)
        finally:
            recording.reset(token)
        swaps = [(at, self._places[id(each)]) for at, each in enumerate(args) if id(each) in self._places]
        fixed = [None if id(each) in self._places else each for each in args]
        self._keep(_tensors(result))
        self.add(
            (function.func.__qualname__, *swaps), partial(_call, function, fixed, swaps, self._latest, result), fixed
        )
        return result

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if self.usable and not _is_view(operation, args, result):
            self._record(operation, args, kwargs, result)
        if not self.usable:
            self._steps.clear()
            self._buffers.clear()
        return result

    def _record(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        arguments = [*args, *kwargs.values()]
        used, made = _tensors(arguments), _tensors(result)
        if not (made and all(map(_is_plain, used)) and _UNREPEATABLE.isdisjoint(operation.tags)):
            self.usable = False
            return
        storages = {_storage(each) for each in used}
        self.usable = all(map(self._knows, used))
        if operation._schema.is_mutable:
            self.usable &= all(_storage(each) in self._buffers for each in made)
            self.add(operation, partial(operation._op, *args, **kwargs), arguments)
        elif any(_storage(each) not in storages for each in made):
            self._keep(made)
            if operation.overloadpacket not in _ALLOCATIONS:
                self.add(operation, _writing_to(made, operation, args, kwargs), arguments)

    def _knows(self, tensor: Tensor) -> bool:
        """Any other came in by a side door, and may be another one next time."""
        return any(_storage(tensor) in known for known in (self._buffers, self._sources, self._constants))

    def _keep(self, made: Sequence[Tensor]) -> None:
        for tensor in made:
            self._buffers[_storage(tensor)] = len(self._buffers), tensor
            self.nbytes += tensor.untyped_storage().nbytes()
        self.usable &= self.nbytes <= self._most_bytes

    def _describe(self, value: Any) -> Hashable:
        """It also notes which inputs are computed with."""
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        if not isinstance(value, Tensor):
            return value if _is_simple(value) else type(value).__name__
        storage = _storage(value) if _is_plain(value) else 0
        if storage in self._sources:
            self._read.add(self._sources[storage])
        owner = self._sources.get(storage), self._buffers.get(storage, [None])[0]
        return owner, value.shape, value.stride(), value.storage_offset(), value.dtype


def _is_view(operation: Any, args: Any, result: Any) -> bool:
    """In inference mode `reshape` and `to` arrive whole, and may have copied."""
    if not (operation.is_view and _is_plain(args[0])):
        return False
    return all(_storage(each) == _storage(args[0]) for each in _tensors(result))


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _call(function: Any, args: list[Any], swaps: list[tuple[int, int]], latest: list[Any], result: Any) -> None:
    for at, place in swaps:
        args[at] = latest[place]
    fresh = function(*args)
    if result is not None:
        result.copy_(fresh)


def _writing_to(made: list[Tensor], operation: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], object]:
    if len(made) == 1 and (in_place := _with_out(operation)):
        return partial(in_place._op, *args, **kwargs, out=made[0])

    def step() -> None:
        for buffer, fresh in zip(made, _tensors(operation._op(*args, **kwargs)), strict=True):
            buffer.copy_(fresh)

    return step


@cache
def _with_out(operation: Any) -> Any:
    """The overload that takes the same arguments and `out`, if there is one."""

    def takes(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads())
    return next((each for each in overloads if takes(each) == [*takes(operation), ("out", "Tensor")]), None)
