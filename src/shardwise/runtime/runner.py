"""Lets tasks run a model without knowing its layout. It divides their examples among passes, and runs those."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import is_out_of_memory
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.decode.decoding import Decoding
from shardwise.runtime.decode.fallback import FallbackDecoding
from shardwise.runtime.decode.paged import PagedDecoding
from shardwise.runtime.examples import Example, Scores, shared_length
from shardwise.runtime.hooks import Layers
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.runtime.limits import BatchLimit
from shardwise.runtime.root import Root
from shardwise.runtime.scoring import head_inputs, score_examples
from shardwise.weights.open_file import check_mapped_files

Result = TypeVar("Result")


__all__ = ["BatchLimit", "Runner", "retrying"]
Groups = list[list[int]]
_SAVED_BY_SHARING = 0.75  # in training, where each sequence still keeps a shared token's keys and values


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
        return self._pass(score_examples, examples, loss_scale=loss_scale, token_loss=loss, share=share)

    def head_inputs(self, examples: Sequence[Example]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Runs one pass that stops before the head. See `scoring.head_inputs`."""
        return self._pass(head_inputs, examples)

    def hidden_states(self, examples: Sequence[Example], layers: Layers) -> Iterator[tuple[int, Tensor]]:
        return self.each(examples, lambda group: self._pass(layers.read, [examples[at] for at in group]))

    def scored(
        self, examples: Sequence[Example], criterion: Criterion = CROSS_ENTROPY
    ) -> Iterator[tuple[int, list[list[float]]]]:
        """Yields each example's index and its part of `Scores.tokens`. A score that is not finite raises an error."""

        def work(group: list[int]) -> Iterator[list[list[float]]]:
            return read(batch := [examples[at] for at in group], self.score(batch, None, criterion.of_pass(group)))

        def read(batch: list[Example], scores: Scores) -> Iterator[list[list[float]]]:
            if not (tokens := scores.tokens.cpu()).isfinite().all():
                raise self.non_finite(batch)
            yield from (each.tolist() for each in tokens.split(scores.owners.bincount(None, len(batch)).tolist(), 1))

        return self.each(examples, work, criterion)

    def each(
        self,
        examples: Sequence[Example],
        work: Callable[[list[int]], Iterable[Result]],
        criterion: Criterion = CROSS_ENTROPY,
    ) -> Iterator[tuple[int, Result]]:
        """Gives `work` the indices of each pass, without gradients. Yields each index and result.

        All the passes that may be in flight are queued before any of their results is asked for.
        """
        left = dict.fromkeys(range(len(examples)))

        @torch.no_grad()
        def attempt(wanted: list[int]) -> Iterator[tuple[int, Result]]:
            groups = ([wanted[at] for at in group] for group in self.passes([examples[at] for at in wanted], criterion))
            while wave := [zip(group, work(group), strict=True) for group in islice(groups, self.limit.in_flight)]:
                yield from chain.from_iterable(wave)

        for index, result in self.retrying(lambda: attempt(list(left))):
            del left[index]
            yield index, result

    def _pass(self, work: Callable[..., Result], examples: Sequence[Example], **options: Any) -> Result:
        work = partial(work, examples, device=self._context.input_device, tile=self.limit.tile, **options)
        result: Result = self._call(work)
        check_mapped_files()
        return result

    def passes(self, examples: Sequence[Example], criterion: Criterion = CROSS_ENTROPY) -> Iterator[list[int]]:
        """Yields the indices of all examples, in groups that fit a pass and waste little of it."""
        root, limit, together = self._root, self.limit, criterion.together
        # A sequence that starts rotary scaling runs alone, and so do all if no probe has shown that padding is safe.
        longest = self.structure.rope_rescale_from if root.fast.attention or root.fast.head else -1
        alone, bundles = list[list[int]](), list[list[int]]()
        for bundle in (list(range(first, first + together)) for first in range(0, len(examples), together)):
            (alone if any(len(examples[at].input_ids) > longest for at in bundle) else bundles).append(bundle)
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
        root, found = self._root, list[tuple[str, torch.dtype]]()

        def check(name: str, *given: object) -> None:
            """A hook's last argument is the module's inputs or its output."""
            values = given[-1][0] if isinstance(given[-1], tuple) and given[-1] else given[-1]
            if not found and isinstance(values, Tensor) and not values.isfinite().all():
                found.append((name, values.dtype))

        with ExitStack() as hooks, torch.no_grad():
            for name, module in list(root.model.named_modules())[1:]:
                parent = name.rpartition(".")[0] or name  # It computed this module's input.
                hooks.enter_context(module.register_forward_pre_hook(partial(check, parent)))
                hooks.enter_context(module.register_forward_hook(partial(check, name)))
            examples() if callable(examples) else self.score(examples)
        found.append((root.structure.head or "the head", root.autocast_dtype or root.model.config.dtype))
        name, dtype = found[0]
        if torch.float16 in (dtype, root.autocast_dtype):
            remedy = "float16 overflows past 65504. Use --dtype bfloat16 or --dtype float32."
        elif self._context.hooks:
            remedy = "Check what your hooks return."
        elif root.training:
            remedy = "Lower --learning-rate, or check that the checkpoint's weights are finite."
        else:
            remedy = "The checkpoint's weights may be damaged. Fetch them again."
        return ShardwiseError(f"NaN or infinity first appears in {name}.\n{remedy}")


def fullest_passes(examples: Sequence[Example], bundles: Groups, most: int) -> Groups:
    """First-fit decreasing packing. The fullest pass runs first, so that the others can reuse its memory."""

    def size(indices: list[int]) -> int:
        return sum(len(examples[index].input_ids) for index in indices)

    groups: Groups = []
    room: list[int] = []
    for bundle in sorted(bundles, key=size, reverse=True):
        needed = size(bundle)
        at = next((at for at, left in enumerate(room) if left >= needed), len(room))
        if at == len(room):
            groups.append([])
            room.append(most)
        groups[at] += bundle
        room[at] -= needed
    return sorted(groups, key=size, reverse=True)


def tree_passes(examples: Sequence[Example], bundles: Groups, most: int, *, training: bool) -> Groups:
    """For rows in which a common beginning is stored once."""

    def added(before: list[int], bundle: list[int]) -> int:
        size, last = 0, examples[before[-1]].input_ids if before else ()
        for ids in (examples[index].input_ids for index in bundle):
            size += len(ids) - int(shared_length(last[:-1], ids) * (_SAVED_BY_SHARING if training else 1))
            last = ids
        return size

    groups: Groups = []
    used = 0
    for bundle in sorted(bundles, key=lambda bundle: list(examples[bundle[0]].input_ids)):
        if not groups or (used := used + added(groups[-1], bundle)) > most:
            groups.append([])
            used = added([], bundle)
        groups[-1] += bundle
    return groups


def padded_passes(examples: Sequence[Example], bundles: Groups, limit: BatchLimit, encoder_decoder: bool) -> Groups:
    input_share, output_share = limit.length_shares
    groups: Groups = []
    longest = 0.0
    for bundle in sorted(bundles, key=lambda bundle: -max(examples[at].length(encoder_decoder) for at in bundle)):
        inputs = -(-max(len(examples[at].input_ids) for at in bundle) // limit.row_step) * limit.row_step
        own = max(inputs / input_share, max(len(examples[at].labels) for at in bundle) * encoder_decoder / output_share)
        longest = max(longest, own)
        if not groups or round((len(groups[-1]) + len(bundle)) * longest) > limit.tokens:
            groups.append([])
            longest = own
        groups[-1] += bundle
    return groups
