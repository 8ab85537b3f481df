"""Hooks the modules of a pass, for a user's function or to read hidden states."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Integral
from statistics import mode
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.machine.user_code import name_of, tensor_from
from shardwise.model.towers import inside
from shardwise.runtime.examples import Example
from shardwise.runtime.root import Root
from shardwise.runtime.scoring import arranged

_POOLED = {None: slice(None), "mean": slice(None), "last": slice(-1, None)}


class PassEnded(Exception):
    """A hook raises this once the rest of the pass is not needed."""


def register_hook(root: Root, name: str, function: Callable[[Tensor], Tensor | None]) -> tuple[RemovableHandle, Event]:
    """The event is set at the first call. A list of modules is refused, and so is the head, which no pass calls."""
    structure, what, called = root.structure, f"The hook {name_of(function)} on {name}", Event()
    parts = [part for unit in structure.units for part in unit.modules if not inside(str(structure.head), [part])]
    modules: dict[str, nn.Module] = {key: each for key, each in root.model.named_modules() if inside(key, parts)}
    if str(name) not in modules or isinstance(modules[name], nn.ModuleList):
        raise ShardwiseError(f"{name} names no block, part of one, embedding or norm. Try {structure.blocks[0].name}.")

    def hook(_module: nn.Module, _inputs: object, output: Any) -> Any:
        called.set()
        first = output if isinstance(output, Tensor) else output[0]
        states = first.reshape(-1, first.shape[-1])
        new = tensor_from(what, states.shape, lambda: states if (found := function(states)) is None else found)
        new = new.to(first).reshape(first.shape)
        return new if first is output else type(output)([new, *output[1:]])

    return modules[name].register_forward_hook(hook), called


class Layers:
    """Reads the hidden states of some layers, which are numbered as in transformers' `output_hidden_states`."""

    def __init__(self, root: Root, numbers: Sequence[int], pooling: str | None) -> None:
        self._numbers, self._pooling, count = numbers, pooling, len(_layer_hooks(root))
        is_list = isinstance(numbers, Sequence) and numbers and all(isinstance(each, Integral) for each in numbers)
        if not (is_list and -count <= min(numbers) <= max(numbers) < count):
            raise ShardwiseError(f"layers is {numbers!r:.60}. Give a list of numbers from 0 to {count - 1}, or -1.")
        if pooling not in list(_POOLED):
            raise ShardwiseError(f'pooling is {pooling!r:.60}. Use "mean", "last" or None.')
        self._row_bytes = len(numbers) * root.structure.width * torch.float32.itemsize

    def held_bytes(self, example: Example) -> int:
        """A pass holds its results twice, while it puts the layers together."""
        return 2 * self._row_bytes * (1 if self._pooling else len(example.input_ids))

    @torch.no_grad()
    def read(self, examples: Sequence[Example], root: Root, device: torch.device, tile: int | None) -> list[Tensor]:
        """Runs a scoring pass as far as the deepest layer. Returns each example's states, in float32 on the host."""
        work = arranged(examples, root, device, tile, share=True, whole=True)
        found, widths = dict[int, list[Tensor]](), set[int]()

        def take(number: int, _module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
            states = (args or kwargs["hidden_states"]) if output is None else output
            states = states if isinstance(states, Tensor) else states[0]
            widths.add(states.shape[-1])
            if states.shape[:-1] != work.inputs["input_ids"].shape or len(widths) > 1:
                raise ShardwiseError("These layers' states are not [tokens, width] of one width. Ask for -1 alone.")
            own = (states.flatten(0, 1)[path[_POOLED[self._pooling]]].float() for path in work.positions)
            found[number] = [(each.mean(0) if self._pooling else each).cpu() for each in own]
            if found.keys() == {*self._numbers}:
                raise PassEnded

        with ExitStack() as hooks, suppress(PassEnded):
            for number in {*self._numbers}:
                hooks.enter_context(_layer_hooks(root)[number](partial(take, number), with_kwargs=True))
            root.model.get_submodule(root.structure.encoder or "")(**work.inputs, use_cache=False)
        return [torch.stack(states) for states in zip(*(found[number] for number in self._numbers), strict=True)]


def _layer_hooks(root: Root) -> list[Callable[..., Any]]:
    """Returns what registers a hook on each layer. The last is the output of the module that holds the blocks."""
    structure = root.structure
    stack = str(mode(unit.stack for unit in structure.blocks if structure.in_encoder(unit) or not structure.encoder))
    blocks, holder = root.model.get_submodule(stack), root.model.get_submodule(stack.rpartition(".")[0])
    layers = [blocks[0].register_forward_pre_hook, *(block.register_forward_hook for block in blocks)]
    collects_itself = compat.accepts(holder, "output_hidden_states")
    omits_first = collects_itself and holder.config.model_type in compat.FAMILIES["no_first_state"]
    return [*(layers[1:] if omits_first else layers[:-1]), holder.register_forward_hook]
