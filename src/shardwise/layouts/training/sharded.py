"""What FSDP2 and ZeRO share. Their passes and saves use collectives, so every process must take part."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.training.base import IDLE, Result, Trainer
from shardwise.machine.group import Group
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Plan
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.examples import Example, Scores
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.runtime.runner import BatchLimit, Runner
from shardwise.weights.sources import Computed, TensorSource


class LockstepRunner(Runner):
    """Keeps the processes' passes in step: one that has no examples left runs idle passes until the others finish."""

    def __init__(self, model: LoadedModel, limit: BatchLimit, call: Callable[..., Any], group: Group) -> None:
        super().__init__(model.root, model.context, limit, call)
        self._group = group

    def score(
        self,
        examples: Sequence[Example],
        loss_scale: float | None = None,
        loss: TokenLoss | None = None,
        share: bool = False,
    ) -> Scores:
        self._group.any(True)
        return super().score(examples, loss_scale, loss, share)

    def passes(self, examples: Sequence[Example], criterion: Criterion = CROSS_ENTROPY) -> Iterator[list[int]]:
        yield from super().passes(examples, criterion)
        while self._group.any(False):
            with torch.no_grad():
                super().score(IDLE)


class ShardedTrainer(Trainer):
    def __init__(self, model: LoadedModel, plan: Plan, options: OptimizerOptions, group: Group) -> None:
        super().__init__(model, plan, options, group)
        self.runner = LockstepRunner(model, plan.settings.limit, self._call, group)
        self._gathers: dict[str, Callable[[], Tensor]] = {}

    def _gathered(self, key: str, shape: Sequence[int], gather: Callable[[], Tensor]) -> TensorSource:
        """A lazy tensor. When the first process reads it, it sends the key, and every process calls `gather`."""
        self._gathers[key] = gather
        return Computed(shape, torch.float32, lambda: self._gathers[self._group.broadcast(key)](), overhead=0)

    def while_gathering(self, write: Callable[[], Result]) -> Result | None:
        result = write() if self._group.leads else None
        # The others wait on the host, with no timeout, for each key. The empty key ends the loop.
        while key := self._group.broadcast(""):
            self._gathers[key]()
        self._gathers.clear()
        return self._group.broadcast(result)
