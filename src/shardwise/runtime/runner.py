"""A model as the tasks see it. Nothing here tells them how it is laid out."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from shardwise import hf_internals
from shardwise.errors import ShardwiseError
from shardwise.examples import Example, LengthShares, Scores, shared_length
from shardwise.machine.capabilities import is_out_of_memory
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.decoding import Decoding, FallbackDecoding, SharedDecoding
from shardwise.runtime.hybrid_decoding import HybridDecoding
from shardwise.runtime.limits import CacheShape, DraftLimit
from shardwise.runtime.long_rope import LongRopeDecoding
from shardwise.runtime.non_finite import explain_non_finite
from shardwise.runtime.pooled_decoding import PooledDecoding
from shardwise.runtime.root import Root
from shardwise.runtime.scoring import score_examples
from shardwise.weights.open_file import check_mapped_files

Result = TypeVar("Result")


@dataclass(frozen=True)
class BatchLimit:
    """How much work fits at once."""

    tokens: int
    """In one pass through the model."""
    prompts: int = 1
    """Decoded together."""
    length_shares: LengthShares = (1, 1)
    """The shares of `tokens` that an encoder and a decoder may each take."""
    row_step: int = 1
    """A padded row takes the memory of the next multiple of this many tokens."""
    cache: CacheShape | None = None
    """Of the lasting cache, if prompts can join a decoding."""
    draft: DraftLimit | None = None
    """For each prompt."""


class Runner:
    def __init__(
        self,
        root: Root,
        context: DeviceContext,
        limit: BatchLimit,
        call: Callable[..., Any] | None = None,
        make_room: Callable[[], BatchLimit] | None = None,
    ) -> None:
        """`call` is the root inside an engine's wrapper, if it has one. `make_room` plans for less memory."""
        self._make_room = make_room
        self._root, self._context, self._limit, self._call = root, context, limit, call or root
        self.structure = root.structure

    @property
    def limit(self) -> BatchLimit:
        return self._limit

    def score(self, examples: Sequence[Example], loss_scale: float | None = None) -> Scores:
        """One pass, with gradients if they are on. `passes` says which examples fit in one."""
        device = self._context.input_device
        scores: Scores = self._call(partial(score_examples, examples, device=device, loss_scale=loss_scale))
        check_mapped_files()
        return scores

    def passes(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """The indices of all examples, in groups that fit a pass and waste little of it."""
        encoder_decoder = self.structure.is_encoder_decoder
        packing = self._root.fast.packing
        if packing and self._root.training:
            yield from self._first_fit([len(example.input_ids) for example in examples])
            return
        if packing:
            order = sorted(range(len(examples)), key=lambda index: list(examples[index].input_ids))
        else:
            order = sorted(range(len(examples)), key=lambda index: -examples[index].length(encoder_decoder))
        group: list[int] = []
        packed = inputs = outputs = 0
        for index in order:
            example = examples[index]
            size, target = len(example.input_ids), len(example.labels) if encoder_decoder else 0
            if size > self.structure.rope_rescale_from:
                yield [index]
                continue
            shared = shared_length(examples[group[-1]].input_ids[:-1], example.input_ids) if packing and group else 0
            input_share, output_share = self._limit.length_shares
            row = -(-max(inputs, size) // self._limit.row_step) * self._limit.row_step
            padded = round((len(group) + 1) * max(row / input_share, max(outputs, target) / output_share))
            if group and (packed + size - shared > self._row_tokens if packing else padded > self._limit.tokens):
                yield group
                group, packed, inputs, outputs, shared = [], 0, 0, 0, 0
            group.append(index)
            packed, inputs, outputs = packed + size - shared, max(inputs, size), max(outputs, target)
        if group:
            yield group

    @property
    def _row_tokens(self) -> int:
        """The most tokens that are packed into one row."""
        return int(min(self._limit.tokens, self._root.longest_shared_row))

    def _first_fit(self, sizes: Sequence[int]) -> list[list[int]]:
        """First-fit decreasing packing. The fullest pass runs first, so that the others can reuse its memory."""
        groups: list[list[int]] = []
        room: list[int] = []
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            at = next((at for at, left in enumerate(room) if left >= sizes[index]), len(room))
            if at == len(room):
                groups.append([])
                room.append(self._row_tokens * (sizes[index] <= self.structure.rope_rescale_from))
            groups[at].append(index)
            room[at] -= sizes[index]
        return sorted(groups, key=lambda group: -sum(sizes[index] for index in group))

    def pooled_decoding(self) -> PooledDecoding | None:
        """None if this job's prompts cannot join one. They are then decoded in the batches of `decodings`."""
        shape = self._limit.cache
        return shape and PooledDecoding(self._root, self._context, self._call, shape, self._limit.tokens)

    def decodings(
        self, lengths: Sequence[int], new_tokens: Sequence[int], width: int
    ) -> Iterator[tuple[list[int], Decoding]]:
        """Groups of prompts that fit together, each with a decoding for up to `width` rows a prompt."""
        groups: list[list[int]] = []
        most_new = max(new_tokens, default=0)

        def kind(index: int) -> object:
            # Prompts share a padded batch, unless rotary scaling will depend on their length or padding is unsafe.
            steady = lengths[index] + new_tokens[index] <= self.structure.rope_rescale_from
            steady &= lengths[index] + most_new <= self._root.longest_shared_row
            return None if self._root.fast.unequal_prompts and steady else lengths[index]

        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if not groups or len(groups[-1]) == self._limit.prompts or kind(groups[-1][0]) != kind(index):
                groups.append([])
            groups[-1].append(index)
        for group in groups:
            length, most = lengths[group[0]], max(new_tokens[index] for index in group)
            crosses = length <= self.structure.rope_rescale_from < max(lengths[i] + new_tokens[i] for i in group)
            make = partial(self._decoding, width, most)
            if crosses and hf_internals.drops_cache_for_long_rope(self._root.model):
                yield group, LongRopeDecoding(self._root, make)
            else:
                yield group, make(0)

    def _decoding(self, width: int, new_tokens: int, in_prompt: int) -> Decoding:
        """`in_prompt` of the new tokens will be read as part of the prompts."""
        if not self._root.fast.shared_cache:
            return FallbackDecoding(self._root, self._context, self._call)
        shared = HybridDecoding if self._root.recurrent else SharedDecoding
        return shared(self._root, self._context, self._call, width * (new_tokens - in_prompt), self._limit.tokens)

    def retry_on_oom(
        self, indices: Iterable[int], attempt: Callable[[list[int]], Iterable[tuple[int, Result]]]
    ) -> Iterator[tuple[int, Result]]:
        """The results of `attempt`. If an accelerator runs out of memory, it is given what is left, with more room."""
        left = dict.fromkeys(indices)
        for index, result in self.retrying(lambda: attempt(list(left)) if left else ()):
            del left[index]
            yield index, result

    def retrying(self, attempt: Callable[[], Iterable[Result]]) -> Generator[Result, None, None]:
        """Each time that an accelerator runs out of memory, `attempt` is called again under a smaller `limit`."""
        while True:
            try:
                yield from attempt()
                return
            except RuntimeError as error:
                if self._make_room is None or not is_out_of_memory(error):
                    raise
            self._limit = self._make_room()  # outside `except`, where the traceback no longer holds the pass's tensors

    def non_finite(self, examples: Sequence[Example]) -> ShardwiseError:
        """The error for examples that gave NaN or infinity. It runs them again to find the first bad module."""
        with torch.no_grad():
            return explain_non_finite(self._root, lambda: self.score(examples))
