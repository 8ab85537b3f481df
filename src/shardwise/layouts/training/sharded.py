"""What FSDP2 and ZeRO share. Their passes and saves use collectives, so every process must take part."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.machine.group import Group
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.examples import Example, Scores
from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.root import Root
from shardwise.runtime.runner import Runner
from shardwise.runtime.trainer import IDLE, Trainer
from shardwise.weights.sources import Computed, TensorSource


class LockstepRunner(Runner):
    """Keeps the processes' passes in step: one that has no examples left runs idle passes until the others finish."""

    group: Group

    def score(self, *arguments: Any, **options: Any) -> Scores:
        self.group.any(True)
        return super().score(*arguments, **options)

    def passes(self, examples: Sequence[Example], criterion: Criterion = CROSS_ENTROPY) -> Iterator[list[int]]:
        yield from super().passes(examples, criterion)
        while self.group.any(False):
            with torch.no_grad():
                super().score(IDLE)


class ShardedTrainer(Trainer):
    def _set_up(self) -> None:
        self.runner = LockstepRunner(self._root, self._context, self.runner.limit, self._call)
        self.runner.group = self._group
        self._gathers: dict[str, Callable[[], Tensor]] = {}

    def _gathered(self, key: str, shape: Sequence[int], gather: Callable[[], Tensor]) -> TensorSource:
        """A lazy tensor. When the first process reads it, it sends the key, and every process calls `gather`."""
        self._gathers[key] = gather
        return Computed(shape, torch.float32, lambda: self._gathers[self._group.broadcast(key)](), overhead=0)

    def while_gathering(self, write: Callable[[], Any]) -> Any:
        result = write() if self._group.leads else None
        # The others wait on the host, with no timeout, for each key. The empty key ends the loop.
        while key := self._group.broadcast(""):
            self._gathers[key]()
        self._gathers.clear()
        return self._group.broadcast(result)


def blocks_with_separate_experts(root: Root) -> list[nn.Module]:
    blocks = dict.fromkeys(root.model.get_submodule(name) for unit in root.structure.blocks for name in unit.modules)
    return [block for block in blocks if any(_holds_experts(*each) for each in block.named_modules())]


def _holds_experts(name: str, module: nn.Module) -> bool:
    return name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)


def reach_every_expert(root: Root) -> None:
    """Makes backward give a gradient to each trained weight of these blocks, in one order, whether or not it ran.

    Experts may be separate modules, as in Switch and NLLB-MoE, and a process runs only those that its own tokens
    choose. FSDP2 and ZeRO pack gradients as backward produces them, so one expert could be given another's.
    """
    for block in blocks_with_separate_experts(root):
        block.forward = partial(_reaching_weights, block, block.forward)


def _reaching_weights(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hidden, *others = args or [kwargs.pop("hidden_states")]
    if torch.is_grad_enabled():
        for weight in block.parameters():
            if weight.requires_grad:
                hidden = with_zero_gradient(hidden, weight)
    return forward(hidden, *others, **kwargs)


def with_zero_gradient(value: Tensor, weight: Tensor) -> Tensor:
    """Returns `value`, made to depend on `weight`. The weight's gradient is complete only after the value's is."""
    zeros = weight.new_zeros(()).expand(weight.shape)
    return with_backward(lambda value, _: value.detach(), lambda grad: [grad, zeros], value, weight)
