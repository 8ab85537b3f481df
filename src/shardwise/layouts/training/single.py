"""Trains in one process. Nothing hooks the gradients, so they can be summed in place."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.compat.patching import set_attributes
from shardwise.errors import ShardwiseError
from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.training.recompute import checkpoint_blocks
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import capabilities
from shardwise.machine.group import Group
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Plan
from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.linear import SUMS_IN_PLACE
from shardwise.runtime.runner import BatchLimit, Runner
from shardwise.runtime.trainer import Trainer

logger = logging.getLogger(__name__)


class SingleProcessTrainer(Trainer):
    _sums_in_place = True

    def __init__(self, model: LoadedModel, plan: Plan, options: OptimizerOptions) -> None:
        super().__init__(model.root, model.context, plan.settings.limit, options, Group())
        self.runner = self._learner = Runner(model.root, model.context, plan.settings.limit, make_room=self._make_room)
        self._checkpointing = plan.settings.checkpointing
        self._least_tokens = 1
        """During a step, a pass must hold its longest example."""
        trained = (each.names for each in model.root.structure.weights if each.names[0] in self._parameters)
        tied = ([*dict.fromkeys(map(model.root.model.get_parameter, names))] for names in trained)
        self._copies: dict[Any, Any] = {copy: original for original, *copies in tied for copy in copies}
        """A tied head on another device has a copy of the embedding, which takes no step of its own."""
        for parameter in (*self._parameters.values(), *self._copies):
            parameter.grad = (
                host_zeros(parameter.shape, parameter.dtype) if parameter.is_cpu else torch.zeros_like(parameter)
            )
            set_attributes(parameter, {SUMS_IN_PLACE: True})
        for module in model.root.model.modules():
            if isinstance(module, nn.Embedding) and capabilities(module.weight.device).sparse_gradients:
                module.sparse = True  # only the rows that were used, instead of a whole matrix in each pass

    def _accumulate(self, examples: Sequence[Example], weight: float, criterion: Criterion) -> list[float]:
        self._least_tokens = criterion.together * max((example.longer_side for example in examples), default=1)
        try:
            return list(self._learner.retrying(partial(super()._accumulate, examples, weight, criterion)))
        finally:
            self._least_tokens = 1

    def _gradient_norm(self) -> float:
        for copy, original in self._copies.items():
            original.grad += copy.grad.to(original.device)
        return super()._gradient_norm()

    def _discard_gradients(self) -> None:
        """Every update ends with this, so the copies get their new values here."""
        super()._discard_gradients()
        for copy, original in self._copies.items():
            copy.detach().copy_(original.detach())
            copy.grad.zero_()

    def _make_room(self) -> BatchLimit:
        """Halves the passes or, if they cannot shrink, recomputes the blocks. The step then begins again."""
        self._discard_gradients()
        tokens, in_flight = self._learner.limit.tokens, self._learner.limit.in_flight
        if tokens > self._least_tokens or in_flight > 1:
            tokens = max(tokens // 2, self._least_tokens)
        elif not self._checkpointing:
            checkpoint_blocks(self._root)
            self._checkpointing = True
        else:
            raise ShardwiseError(
                "an accelerator ran out of memory, even with one example at a time.\n"
                "Stop other programs that use it, or give what it really has free with --max-memory, and --resume."
            )
        how = " with gradient checkpointing" if self._checkpointing else ""
        logger.warning("An accelerator ran out of memory. Trying again at %d tokens a pass%s.", tokens, how)
        return replace(self._learner.limit, tokens=tokens, in_flight=max(in_flight // 2, 1))
