"""Decodes over the paged cache. Prompts join at any time, and one pass can also verify a tree of draft tokens."""

import math
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from shardwise import compat
from shardwise.kernels.slot_lookup import SlotLookup
from shardwise.runtime.cache.layers import CacheLayers, StateView
from shardwise.runtime.cache.paged import PagedCache, along, common_length
from shardwise.runtime.cache.steps import Histories, StaticSteps, StepInputs, plain_step
from shardwise.runtime.decode.decoding import Decoding, Node, Prompt, Row
from shardwise.runtime.decode.reading import Piece, micro_batches, packed_reading, padded_reading
from shardwise.runtime.layers.kv_cache import PoolView
from shardwise.runtime.layers.lazy_weight import drafting
from shardwise.runtime.layers.slot_pool import RESERVED
from shardwise.weights.open_file import check_mapped_files

_HEADROOM = 16  # A prompt joins others only if there is room for this many of its new tokens.
_WORTH_WAITING = 32  # A prompt waits for one that is being read, if they share this many more tokens.
_RENDERED_AGAIN = 16  # A chat's next turn may change this many of a prompt's last tokens, so a snapshot precedes them.
_WORTH_A_SNAPSHOT = 64  # A snapshot takes a pass of its own, so it must save reading this many tokens.
_FEWEST_LOGITS = 8


class PagedDecoding(Decoding):
    """It takes the context's cache, and gives it back in `close`. Without that, the cache is simply dropped."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context, self._fast = self._context, self._root.fast
        context.fit_cache(self._shape)
        self._cache, context.cache = context.cache or PagedCache(CacheLayers(self._root.model), self._shape), None
        self._layers = self._cache.layers
        self._replays = self._fast.replay and context.recorder is not None and not context.hooks
        self._replays &= context.input_device.type == "cpu" or not self._shape.spilled  # A graph cannot ask the host.
        if self._replays and context.input_device.type == "cpu":  # Spare tiles are cheap, and serve longer calls too.
            self._longest = max(self._longest, int(min(self._root.structure.context or 0, self._switch)))
        self._draft_steps = StaticSteps(context.new_step())
        self._drafted: dict[tuple[Row, int], int] = {}
        """Maps each checked node, by its row and its number, to its token."""

    @property
    def used(self) -> int:
        return self._cache.used

    def admit(self, prompt: Prompt) -> Row | None:
        cache, source = self._cache, len(prompt.ids) if self._has_encoder else 0
        others = {row.family: row for row in cache.live}.values()
        if others and (
            sum(row.prompt.rows for row in others) + prompt.rows > self._shape.rows
            or sum(len(row.tokens) for row in others) + prompt.length > self._shape.listed
            or (not self._fast.joining and any(row.length for row in others))
        ):
            return None
        tokens = np.array(prompt.written if self._has_encoder else [*prompt.ids, *prompt.written], np.int64)
        row = cache.add(Row(prompt, tokens, self._key(prompt, len(tokens))))
        cache.find_prefix(row)
        if not cache.has_room(source + prompt.rows * min(prompt.new_tokens, _HEADROOM)):
            cache.drop(row)
            return None
        row.source, row.cached = cache.take(cache.pools[0], source), row.length
        return row

    def _key(self, prompt: Prompt, length: int) -> Hashable:
        """A row has no key if its keys and values will depend on more than the tokens before them."""
        if self._has_encoder or self._fast.whole_prompts or self._context.hooks:
            return None
        is_long = self._rereads and length > self._switch
        return (prompt.adapter, prompt.key, is_long) if is_long or length + prompt.new_tokens <= self._switch else None

    def _kind(self, row: Row, stop: int) -> tuple[float, int]:
        """Rows share a pass only if they are of one kind. It has the length that their rotary scaling depends on."""
        reach = max(stop, len(row.tokens) if self._rereads else 0 if self._has_encoder else len(row.prompt.ids))
        reach_used = 0 if reach <= self._switch else self._switch + 1 if self._rereads else reach
        return reach_used, stop if stop > self._root.longest_shared_row or not self._fast.joining else 0

    def read(self, rows: Sequence[Row], most: int | None = None) -> dict[Row, Tensor]:
        if self._has_encoder and (going := [row for row in rows if row.length]):  # Its decoder reads a token at a time.
            found = dict(zip(going, self._advance(going)[:, None], strict=True))
            return {row: logits for row, logits in found.items() if row.prompt.all_logits or not row.unread}
        pieces = self._pieces(rows, min(most or self._chunk, self._chunk) if self._fast.joining else self._chunk)
        # If only the last token of each running row is unread, the recorded step reads them much sooner than a pass.
        is_step = self._replays and self._fast.trees and len(pieces) == len(self._cache.live)
        if is_step and all(row.unread == row.prompt.rows == 1 < row.prompt.new_tokens for row, _, _ in pieces):
            logits = self._advance([each.row for each in pieces])[:, None].clone()
        else:
            found = {}
            for part in micro_batches(pieces, self._part_tokens, cut=self._fast.trees):
                found |= zip((each.row for each in part), self._prefill(part), strict=True)
            logits = torch.stack([*found.values()])
        check_mapped_files()
        # Attention multiplies masked values by 0, so a NaN also spoils the keys of the tokens before it in its pass.
        for (row, _, stop), is_sound in zip(pieces, logits[:, -1].sum(1).isfinite().tolist(), strict=True):
            row.length, row.key = stop, row.key if is_sound else None
            if stop in row.stops or (not row.unread and len(self._cache.pools) > 1):
                self._keep(row)
        read = zip((each.row for each in pieces), logits, strict=True)
        return {row: own for row, own in read if row.prompt.all_logits or not row.unread}

    def _pieces(self, rows: Sequence[Row], room: int) -> list[Piece]:
        pieces: list[Piece] = []
        for row in rows:
            if row.length == row.cached:
                if any(_is_worth_waiting(row, each) for each in pieces):
                    continue
                self._begin(row)
            left = room - sum(each.size for each in pieces) if self._fast.trees else room
            piece = Piece(row, row.length, self._stop(row, left))
            if pieces and not (left and self._share_a_pass([*pieces, piece], room)):
                break
            pieces.append(piece)
        return pieces

    def _begin(self, row: Row) -> None:
        """Looks for a prefix again, and plans snapshots of recurrent state: at a branch, and shortly before the end."""
        branch = min(self._cache.find_prefix(row), len(row.tokens) - 1)
        if folder := self._context.prefix_folder:
            folder.load(self._cache, row)
        row.cached, row.stops = row.length, ()
        if self._layers.recurrent and row.key is not None:
            end, has_room = len(row.tokens) - _RENDERED_AGAIN, len(self._cache.live) < self._shape.snapshots
            row.stops = [branch] if branch - row.length >= _WORTH_WAITING else []
            if has_room and end - max([row.length, *row.stops]) >= _WORTH_A_SNAPSHOT:
                row.stops = [*row.stops, end]

    def _stop(self, row: Row, room: int) -> int:
        start, prompt, scan = row.length, row.prompt, self._root.scan_chunk
        if self._has_encoder or (self._fast.whole_prompts and (start or prompt.all_logits)):
            return start + 1
        stops = [len(row.tokens), *(stop for stop in row.stops if stop > start)]
        if self._fast.whole_prompts:
            stops.append(max(len(prompt.ids), self._chunk))
        elif row.unread > room:
            stops.append(start + (room - room % scan or room))
        if prompt.all_logits:
            stops.append(start + max(self._shape.rows, _FEWEST_LOGITS))
        if not self._rereads and self._switch < math.inf:  # Dynamic scaling gave each token of a reply its own.
            stops.append(max(len(prompt.ids), int(self._switch), start + 1))
        return min(stops)

    def _share_a_pass(self, pieces: Sequence[Piece], room: int) -> bool:
        first, last, stops = pieces[0], pieces[-1], [each.stop for each in pieces]
        if self._kind(first.row, first.stop) != self._kind(last.row, last.stop):
            return False
        if first.row.prompt.all_logits or last.row.prompt.all_logits:
            return False
        if self._fast.trees:
            return sum(stops) <= self._shape.seen
        if (first.start or last.start) and not (first.start and last.start and first.size == last.size):
            return False
        sizes = [len(each.row.source) or each.size for each in pieces]
        longest = max(sizes) + -max(sizes) % self._root.scan_chunk
        is_even = len(sizes) * (max(sizes) - _WORTH_A_SNAPSHOT) <= 2 * sum(sizes) or not self._fast.joining
        return is_even and len(sizes) * longest <= room and len(stops) * max(stops) <= self._shape.seen

    def _prefill(self, pieces: Sequence[Piece]) -> Tensor:
        """Returns [pieces, tokens, vocabulary], for each piece's last token or for all of the only piece's."""
        cache, rows, first = self._cache, [each.row for each in pieces], pieces[0]
        cache.extend(rows, [each.stop - each.row.length for each in pieces])
        count = first.size if first.row.prompt.all_logits else 1
        kept: int | Tensor = count
        if self._fast.trees and first.stop <= self._shape.seen:  # A longer one is alone, and attends in parts.
            reading, ends = packed_reading(pieces), torch.tensor([each.size for each in pieces]).cumsum(0)
            kept = (ends[:, None] + torch.arange(-count, 0)).flatten()
        else:
            reading = padded_reading(pieces, has_encoder=self._has_encoder, attends=self._layers.attends)
        views = [PoolView(*each, reading.past, self._shape) for each in zip(cache.pools, reading.prefills, strict=True)]
        states = None
        if self._layers.recurrent:
            read, written = map(torch.from_numpy, cache.next_states(rows))
            states = StateView(cache.states, self._send(read) if first.start else None, self._send(written))
        source = None if reading.source is None else PoolView(cache.pools[0], reading.source, 0, self._shape)
        reach = int(self._kind(first.row, first.stop)[0])
        is_short = reach > max(each.stop for each in pieces)
        rotary = compat.rotary_as_if_at(self._root.model, reach - 1) if is_short else nullcontext()
        with rotary, self._layers.for_pass(views, states, source) as cached:
            logits: Tensor = self._forward(reading.adapters, reading.inputs | cached, kept).logits
        shape = len(pieces), count, logits.shape[-1]  # A model that gives every token's logits must fail the probe.
        return (logits.view(shape) if isinstance(kept, Tensor) else logits[:, -count:]).float()

    def fork(self, row: Row) -> Row:
        return self._cache.fork(row, self._cache.live)

    def free(self, row: Row, *, keep: bool = True) -> None:
        if keep:
            self._keep(row)
        self._cache.drop(row)

    def _keep(self, row: Row) -> None:
        self._cache.keep(row)
        if (folder := self._context.prefix_folder) and not self._context.hooks:
            folder.save(self._cache, row)

    def reserve(self, rows: Sequence[Row], tokens: int = 1) -> bool:
        return self._cache.has_room(sum(max(row.length + tokens - len(row.slots[0]), 0) for row in rows))

    def step(self, rows: Sequence[Row], tokens: Sequence[int]) -> Tensor:
        for row, token in zip(rows, tokens, strict=True):
            row.tokens = np.concatenate([row.tokens, [token]])
            if len(row.slots[0]) > row.length:
                self._cache.settle(row, ())
        return self._advance(rows)

    def _advance(self, rows: Sequence[Row]) -> Tensor:
        """Reads each row's next token, in one pass for each kind of row in each micro-batch."""
        outgrown = [row for row in rows if self._rereads and row.length == self._switch]
        found, kinds = self._read_again(outgrown), dict[tuple[int, object], list[Row]]()
        for at, row in enumerate(rows):
            if row not in found:
                kinds.setdefault((at // self._part_rows, self._kind(row, row.length + 1)), []).append(row)
        for (part, _), group in kinds.items():
            if part not in self._cache.steps:
                self._cache.steps[part] = StaticSteps(self._context.new_step(), stateful=self._layers.recurrent)
            self._cache.extend(group, [1] * len(group))
            logits = self._step([Node(row, row.tokens[row.length], ()) for row in group], self._cache.steps[part])
            for row in group:
                row.length += 1
            if len(group) == len(rows):
                return logits
            found |= zip(group, logits.clone(), strict=True)
        return torch.stack([found[row] for row in rows])

    def _read_again(self, rows: Sequence[Row]) -> dict[Row, Tensor]:
        """Keys that were made with LongRoPE's short factors are wrong for a longer row. Beams share the new ones."""
        found = {}
        for row in rows:
            self._cache.clear(row)
            row.key = self._key(row.prompt, len(row.tokens)) or row.family
        for row in rows:
            self._cache.find_prefix(row)
            while row.unread:
                piece = Piece(row, row.length, min(row.length + self._chunk, len(row.tokens)))
                found[row], row.length = self._prefill([piece])[0, -1], piece.stop
        return found

    def _step(self, nodes: Sequence[Node], static: StaticSteps | None, most_rows: int = 0) -> Tensor:
        """Each node's token goes in the last slot of its path. One that has no path takes its row's last slot."""
        rows, tokens, _ = zip(*nodes, strict=True)
        slots = [[along(each, row.length, path) for each in row.slots] if path else row.slots for row, _, path in nodes]
        cache, per_row = self._cache, np.zeros((5, len(rows)), np.int64)
        per_row[:3] = tokens, [len(each[0]) - 1 for each in slots], [row.prompt.adapter for row in rows]
        if self._layers.recurrent:
            per_row[3:] = cache.next_states(rows)
        pools = zip(zip(*slots, strict=True), cache.pools, strict=True)
        histories = [Histories(own, pool.window, RESERVED + pool.capacity, self._longest) for own, pool in pools]
        if self._has_encoder:
            histories.append(histories[0]._replace(slots=[row.source for row in rows]))
        inputs, context = StepInputs(per_row, histories), self._context
        if static is not None and self._replays:
            logits = static(self._one_token, inputs, context.input_device, context.recorder, most_rows)
        else:
            logits = plain_step(self._one_token, inputs, self._send)
        check_mapped_files()
        return logits

    def _one_token(self, per_row: Tensor, lookups: Sequence[SlotLookup]) -> Tensor:
        cache, (ids, positions, adapters, read, written), last = self._cache, per_row, lookups[-1]
        views = [PoolView(*own, own[1].length - 1, cache.shape) for own in zip(cache.pools, lookups, strict=False)]
        states = StateView(cache.states, read, written) if self._layers.recurrent else None
        # The lookups already leave padding out. A mask of ones is passed anyway, because a model that is given
        # none reads the ids in Python to warn about padding, and that cannot be recorded.
        mask = None if states else ids.new_ones((), dtype=torch.long).expand(last.rows, last.length)
        inputs: dict[str, Any] = {"input_ids": ids[:, None], "position_ids": positions[:, None]}
        source = None
        if self._has_encoder:  # The keys and values made from its output are stored, so only its length matters.
            encoded = BaseModelOutput(torch.empty(last.rows, last.length, 0, device=ids.device))
            inputs = {"decoder_input_ids": ids[:, None], "encoder_outputs": encoded}
            source = PoolView(cache.pools[0], last, last.length, cache.shape, is_source=True)
        with self._layers.for_pass(views, states, source) as cached:
            logits: Tensor = self._forward(adapters, inputs | cached | {"attention_mask": mask}).logits
        return logits[:, -1].float()

    def check(self, nodes: Sequence[Node]) -> Tensor:
        """Returns the logits after each node, whose ancestors must be in this call or an earlier one."""
        self._drafted |= {(node.row, node.path[-1]): node.token for node in nodes}
        return self._step_nodes(nodes, None, 0)

    def draft(self, nodes: Sequence[Node], width: int) -> Tensor:
        """Runs `check` with the weights' 4-bit drafts, if any. A row has at most `width` nodes in a call."""
        with drafting():
            return self._step_nodes(nodes, self._draft_steps, len({node.row for node in nodes}) * width)

    def _step_nodes(self, nodes: Sequence[Node], static: StaticSteps | None, most_rows: int) -> Tensor:
        sizes = {node.row: node.path[-1] + 1 for node in sorted(nodes, key=lambda node: node.path[-1])}
        self._cache.extend(list(sizes), list(sizes.values()))
        return self._step(nodes, static, most_rows)

    def accept(self, nodes: Sequence[Node]) -> None:
        """Continues each node's row from that node, and frees the slots of its other nodes."""
        for row, _, path in nodes:
            self._cache.settle(row, path)
            row.tokens = np.concatenate([row.tokens, [self._drafted[row, number] for number in path]])
            row.length += len(path)
        self._drafted.clear()

    def close(self) -> None:
        for row in list(self._cache.live):
            self.free(row)
        self._context.cache = self._cache


def _is_worth_waiting(row: Row, piece: Piece) -> bool:
    """Says whether another row is about to read a beginning that this one can then share."""
    length, other = row.length + _WORTH_WAITING, piece.row
    if row.key is None or row.key != other.key or row.prompt.all_logits or len(row.tokens) <= length:
        return False
    return common_length(row.tokens, other.tokens) >= max(length, piece.start + _WORTH_WAITING)
