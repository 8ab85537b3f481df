"""Decoding steps without the blocks' Python, which on a CPU takes as long as a small model's arithmetic.

Each block's step is recorded on fixed buffers. A recording bakes in Python's numbers, such as lengths, so it is
replayed only once another step has given the same one. Blocks are alike, so one block proves it for the rest.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache

from shardwise.kernels.linear import FEW_ROWS
from shardwise.kernels.tape import Tape
from shardwise.model.masks import Mask
from shardwise.sizes import MIB

MOST_BYTES = 32 * MIB
"""For the buffers of all recordings. A model that needs more is too large for Python to matter."""
_TRIES = 2
_LONGEST_WAIT = 8
_PASSABLE = Tensor | Mask | Cache | int | float | str | None


class _Recording:
    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], most_bytes: int) -> None:
        inputs = _leaves((*args, *kwargs.values()))
        self.form = len(args), len(inputs), *kwargs
        self.tape = Tape(inputs, [*module.parameters(), *module.buffers()], most_bytes)
        own = iter(self.tape.inputs)
        fixed = _mapped(lambda _: next(own), (args, tuple(kwargs.values())))
        with self.tape.running():
            self.result = type(module).forward(module, *fixed[0], **dict(zip(kwargs, fixed[1], strict=True)))
        _mapped(self.tape.note_result, self.result)
        # Whatever else goes in or comes out could be changed by the Python that a replay leaves out.
        self.usable = self.tape.usable and all(isinstance(each, _PASSABLE) for each in _leaves((*inputs, self.result)))
        self.signature = hash((type(module), *self.tape.signature))


class Replays:
    """The recordings of one decoding."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._tries = dict.fromkeys(blocks, 0)
        """For each module that may be replayed, how often it has been recorded for this number of rows."""
        self._blocks = frozenset(blocks)
        self._recordings: dict[nn.Module, _Recording] = {}
        self._first_seen: dict[Hashable, int] = {}
        self._steady: set[Hashable] = set()
        self._step = self._rows = self._resume_at = self._wait = 0

    def forget(self) -> None:
        """Let go of the buffers, and of the weights as they are now."""
        self._recordings.clear()
        self._tries = dict.fromkeys(self._tries, 0)

    @contextmanager
    def step(self, rows: int) -> Iterator[None]:
        self._step += 1
        if rows != self._rows:  # recording does not pay while rows keep leaving
            self.forget()
            self._rows, self._resume_at = rows, self._step + self._wait
            self._wait = min(2 * self._wait + 1, _LONGEST_WAIT)
        modules = list(self._tries) if rows <= FEW_ROWS and self._step >= self._resume_at else []
        modules = [module for module in modules if "forward" not in vars(module)]
        for module in modules:
            vars(module)["forward"] = partial(self._forward, module)
        try:
            yield
        finally:
            for module in modules:
                del vars(module)["forward"]

    def _forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        known = self._recordings.get(module)
        if known is not None and known.signature in self._steady:
            inputs = _leaves((*args, *kwargs.values()))
            if known.form == (len(args), len(inputs), *kwargs) and known.tape.accepts(inputs):
                known.tape.replay(inputs)
                return _mapped(known.tape.latest, known.result)
        if module not in self._tries:
            return type(module).forward(module, *args, **kwargs)
        self._recordings.pop(module, None)
        room = MOST_BYTES - sum(each.tape.nbytes for each in self._recordings.values())
        made = _Recording(module, args, kwargs, room)
        self._tries[module] += 1
        if made.usable and self._first_seen.setdefault(made.signature, self._step) != self._step:
            self._steady.add(made.signature)
        if made.usable and self._tries[module] < _TRIES + (made.signature in self._steady):
            self._recordings[module] = made
        else:
            del self._tries[module]
            if module in self._blocks and made.tape.nbytes <= room:  # T5's first block has parts that are steady
                self._tries |= dict.fromkeys(_parts(module), 0)
        return made.result


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from _parts(child)
        elif child._modules:
            yield child


def _leaves(values: tuple[Any, ...]) -> list[Any]:
    return [leaf for each in values for leaf in (_leaves(each) if type(each) is tuple else (each,))]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(_mapped(function, each) for each in value) if type(value) is tuple else function(value)
