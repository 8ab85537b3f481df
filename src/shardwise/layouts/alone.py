"""Training in one process. No engine watches the gradients, so they can be summed in place."""

import logging
from collections.abc import Sequence

import torch
from torch import nn

from shardwise.checkpoint.sources import host_zeros
from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.layouts.checkpointing import checkpoint_blocks
from shardwise.layouts.engine import Engine
from shardwise.model.examples import Example
from shardwise.model.linear import SUMS_IN_PLACE
from shardwise.model.root import Root
from shardwise.model.runner import Piece, Runner
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Method

logger = logging.getLogger(__name__)


class LoneEngine(Engine):
    def __init__(self, root: Root, method: Method, options: OptimizerOptions) -> None:
        super().__init__(root, method.piece, options, Group())
        self._tokens, self._checkpointing = method.piece.tokens, method.checkpointing
        self._sides = method.piece.sides
        self.runner = Runner(root, method.piece, make_room=self._make_room)
        for parameter in self._parameters.values():
            parameter.grad = (
                host_zeros(parameter.shape, parameter.dtype) if parameter.is_cpu else torch.zeros_like(parameter)
            )
            setattr(parameter, SUMS_IN_PLACE, True)
        for module in root.model.modules():
            if isinstance(module, nn.Embedding) and module.weight.is_cpu:
                module.sparse = True  # only the rows that were used, instead of a whole matrix in each pass

    def _accumulate(self, examples: Sequence[Example], weight: float) -> list[float]:
        self._root.head_gradient_factor = weight
        while True:
            try:
                return super()._accumulate(examples, weight)
            except torch.OutOfMemoryError:
                pass  # its traceback holds the activations until this clause ends
            self._discard_gradients()
            longest = max(example.longer_side for example in examples)
            self._learner = Runner(self._root, self._make_room(longest))

    def _make_room(self, longest: int = 1) -> Piece:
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
        how = " with gradient checkpointing" * self._checkpointing
        logger.warning("An accelerator ran out of memory. Trying again at %d tokens a pass%s.", self._tokens, how)
        return Piece(self._tokens, sides=self._sides)
