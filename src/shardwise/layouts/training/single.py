"""Training in one process. No trainer watches the gradients, so they can be summed in place."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from shardwise.errors import ShardwiseError
from shardwise.layouts.training.base import Trainer
from shardwise.layouts.training.recompute import checkpoint_blocks
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import capabilities, suppress_out_of_memory
from shardwise.machine.group import Group
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import RunSettings
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.linear import SUMS_IN_PLACE
from shardwise.runtime.root import Root
from shardwise.runtime.runner import BatchLimit, Runner

logger = logging.getLogger(__name__)


class SingleProcessTrainer(Trainer):
    _sums_in_place = True

    def __init__(self, root: Root, context: DeviceContext, settings: RunSettings, options: OptimizerOptions) -> None:
        super().__init__(root, context, settings.limit, options, Group())
        self._tokens, self._checkpointing = settings.limit.tokens, settings.checkpointing
        self._limit = settings.limit
        self.runner = Runner(root, context, settings.limit, make_room=self._make_room)
        for parameter in self._parameters.values():
            parameter.grad = (
                host_zeros(parameter.shape, parameter.dtype) if parameter.is_cpu else torch.zeros_like(parameter)
            )
            setattr(parameter, SUMS_IN_PLACE, True)
        for module in root.model.modules():
            if isinstance(module, nn.Embedding) and capabilities(module.weight.device).sparse_gradients:
                module.sparse = True  # only the rows that were used, instead of a whole matrix in each pass

    def _accumulate(self, examples: Sequence[Example], weight: float, criterion: Criterion) -> list[float]:
        while True:
            with suppress_out_of_memory():
                return super()._accumulate(examples, weight, criterion)
            self._discard_gradients()
            longest = criterion.together * max(example.longer_side for example in examples)
            self._learner = Runner(self._root, self._context, self._make_room(longest))

    def _make_room(self, longest: int = 1) -> BatchLimit:
        if self._tokens > longest:
            self._tokens = max(self._tokens // 2, longest)
        elif not self._checkpointing:
            checkpoint_blocks(self._root)
            self._checkpointing = True
        else:
            raise ShardwiseError(
                "an accelerator ran out of memory, even with one example at a time.\n"
                "Stop other programs that use it, or give what it really has free with --max-memory, and --resume."
            )
        how = " with gradient checkpointing" if self._checkpointing else ""
        logger.warning("An accelerator ran out of memory. Trying again at %d tokens a pass%s.", self._tokens, how)
        return replace(self._limit, tokens=self._tokens)
