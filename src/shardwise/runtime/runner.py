"""Lets tasks run a model without knowing its layout."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import is_out_of_memory
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.decode.decoding import Decoding
from shardwise.runtime.decode.fallback import FallbackDecoding
from shardwise.runtime.decode.paged import PagedDecoding
from shardwise.runtime.examples import Example, Scores
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.runtime.limits import BatchLimit
from shardwise.runtime.non_finite import explain_non_finite
from shardwise.runtime.passes import fullest_passes, padded_passes, tree_passes
from shardwise.runtime.root import Root
from shardwise.runtime.scoring import head_inputs, score_examples
from shardwise.weights.open_file import check_mapped_files

Result = TypeVar("Result")


__all__ = ["BatchLimit", "Runner", "retrying"]


def retrying(
    attempt: Callable[[], Iterable[Result]], make_room: Callable[[], None] | None
) -> Generator[Result, None, None]:
    """Yields the results of `attempt`, which begins again after `make_room` if an accelerator runs out of memory."""
    while True:
        try:
            yield from attempt()
            return
        except RuntimeError as error:
            if make_room is None or not is_out_of_memory(error):
                raise
        make_room()  # outside `except`, where the traceback no longer holds the pass's tensors


class Runner:
    def __init__(
        self,
        root: Root,
        context: DeviceContext,
        limit: BatchLimit,
        call: Callable[..., Any] | None = None,
        make_room: Callable[[], BatchLimit] | None = None,
    ) -> None:
        """`call` is the root inside a trainer's wrapper, if it has one. `make_room` plans for less memory."""
        self._make_room = make_room
        self._root, self._context, self.limit, self._call = root, context, limit, call or root
        self.structure = root.structure

    def score(
        self,
        examples: Sequence[Example],
        loss_scale: float | None = None,
        loss: TokenLoss | None = None,
        share: bool = False,
    ) -> Scores:
        """Runs one pass, with gradients if they are on. `passes` says which examples fit in one."""
        device = self._context.input_device
        scores: Scores = self._call(
            partial(score_examples, examples, device=device, loss_scale=loss_scale, token_loss=loss, share=share)
        )
        check_mapped_files()
        return scores

    def head_inputs(self, examples: Sequence[Example]) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
        """Runs one pass that stops before the head. See `scoring.head_inputs`."""
        hidden, logits_of = self._call(partial(head_inputs, examples, device=self._context.input_device))
        check_mapped_files()
        return hidden, logits_of

    def passes(self, examples: Sequence[Example], criterion: Criterion = CROSS_ENTROPY) -> Iterator[list[int]]:
        """Yields the indices of all examples, in groups that fit a pass and waste little of it."""
        root, limit, together = self._root, self.limit, criterion.together
        bundles = [list(range(first, first + together)) for first in range(0, len(examples), together)]
        alone = [
            each
            for each in bundles
            if any(len(examples[at].input_ids) > self.structure.rope_rescale_from for at in each)
        ]
        alone = alone if root.fast.attention or root.fast.head else bundles  # no probe has shown that padding is safe
        apart = {each[0] for each in alone}
        bundles = [each for each in bundles if each[0] not in apart]
        row = int(min(limit.tokens, root.longest_shared_row))
        if not root.fast.packing:
            groups = padded_passes(examples, bundles, limit, self.structure.is_encoder_decoder)
        elif root.training and not criterion.share:
            groups = fullest_passes(examples, bundles, row)
        else:
            groups = tree_passes(examples, bundles, row, training=root.training)
        yield from (*alone, *groups)

    def decoding(self) -> Decoding:
        kind = PagedDecoding if self._root.fast.shared_cache else FallbackDecoding
        return kind(self._root, self._context, self._call, self.limit)

    def retrying(self, attempt: Callable[[], Iterable[Result]]) -> Generator[Result, None, None]:
        """Each time that an accelerator runs out of memory, `attempt` is called again under a smaller `limit`."""
        return retrying(attempt, partial(self._lower_limit, self._make_room) if self._make_room else None)

    def _lower_limit(self, make_room: Callable[[], BatchLimit]) -> None:
        self.limit = make_room()

    def non_finite(self, examples: Sequence[Example] | Callable[[], object]) -> ShardwiseError:
        """Returns the error for a NaN or infinity. To find its module, the examples or the function run again."""
        with torch.no_grad():
            return explain_non_finite(self._root, examples if callable(examples) else lambda: self.score(examples))
