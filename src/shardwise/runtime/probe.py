"""Tries each fast path on a small random miniature of a model, and trusts those that match its own forward."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.compat import Model
from shardwise.errors import ShardwiseError
from shardwise.kernels import lowering
from shardwise.kernels.replay.cpu_graph import Replay, Work
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, find_structure
from shardwise.runtime.cache.layers import cache_sizes
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.decode.decoding import Decoding, Node, Prompt, Row
from shardwise.runtime.decode.fallback import FallbackDecoding
from shardwise.runtime.decode.paged import PagedDecoding
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.attention.interface import use_shared_attention
from shardwise.runtime.layers.experts import use_sourced_experts
from shardwise.runtime.layers.loss import TailKind, known_output, measured_tail
from shardwise.runtime.layers.tiles import tile_blocks
from shardwise.runtime.limits import BatchLimit, CacheShape
from shardwise.runtime.miniature import TOKENS, build_miniature, own_logits
from shardwise.runtime.root import FastPaths, Root
from shardwise.runtime.scoring import score_examples
from shardwise.weights.sources import MemoryTensor

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# These are longer than the miniature's sliding windows and of unequal lengths, and two share a prefix.
_SEQUENCES = [[TOKENS[i * step % len(TOKENS)] for i in range(size)] for step, size in ((3, 11), (5, 7))]
_SEQUENCES.append(_SEQUENCES[0][:4] + _SEQUENCES[1][1:])
_LONG_AND_SHORT = [_SEQUENCES[0], TOKENS[:1]]
# Each beam's parent at each step of a search on the first two sequences. Beams branch, swap and are dropped.
# There are enough steps for the last to be a replay.
_PARENTS = [[0, 0, 1, 1], [1, 0, 3, 3], [0, 0, 3, 2], [1, 0, 2, 3], [1, 3, 2]]
_SHAPE = CacheShape(slots=64, rows=4, length=32, added=24, seen=64)
_LIMIT, _IN_PARTS = BatchLimit(24, cache=_SHAPE), BatchLimit(8, cache=_SHAPE._replace(seen=5))


def probe(spec: ModelSpec, structure: Structure) -> FastPaths:
    has_experts = any(weight.active_experts for weight in structure.weights)
    with torch.no_grad():
        try:
            miniature = build_miniature(spec, structure)
            trials = _Trials(miniature)
        except Exception:  # an architecture can raise anything when given a small config
            logger.debug("No small miniature of %s could be run.", spec.name, exc_info=True)
            return FastPaths(experts=has_experts)  # transformers' interface says what they compute
        if trials.sees_the_future():
            raise ShardwiseError(
                f"{spec.name} lets a token see those after it, as an encoder such as BERT does.\n"
                "Use a causal or encoder-decoder language model."
            )
        use_sourced_experts(miniature)
        experts = has_experts and _passes(trials.scoring, FastPaths())
        use_sourced_experts(miniature, used=experts)
        tail = next((kind for kind in get_args(TailKind) if _passes(trials.head, kind)), None)
        use_shared_attention(miniature)
        if (fast := _attention_paths(trials)) is None:
            compat.use_attention(miniature, "eager")
            fast = FastPaths(own_padding=_passes(trials.decoding, FastPaths(own_padding=True)))
        tiles = fast.packing and trials.root.longest_shared_row == math.inf and _passes(trials.tiling)
        may_part = fast.prompt_chunks and not structure.is_encoder_decoder
        parts = may_part and _passes(trials.decoding_alone, fast, _IN_PARTS)
    return replace(fast, head=tail is not None, head_tail=tail or "none", experts=experts, tiles=tiles, parts=parts)


def _attention_paths(trials: "_Trials") -> FastPaths | None:
    """None if our attention does not suit the model. Scoring and decoding are judged apart."""
    plain = FastPaths(attention=True)
    fast = _passes(trials.scoring, plain) and _decoding_paths(trials, plain)
    if not fast:
        return None
    may_pack = not trials.root.structure.is_encoder_decoder and not trials.root.recurrent
    packing = may_pack and _passes(trials.scoring, replace(plain, packing=True))
    trees = replace(fast, packing=packing, trees=True)
    may_check = packing and fast.joining and trials.root.longest_shared_row == math.inf
    return replace(trees, trees=may_check and _passes(trials.checking, trees))


def _decoding_paths(trials: "_Trials", plain: FastPaths) -> FastPaths | None:
    paged = [joining := replace(plain, joining=True)]
    paged += [replace(joining, whole_prompts=True)] if trials.root.recurrent else []
    paged += [plain] if trials.root.structure.is_encoder_decoder else []  # BART counts positions from its cache.
    for fast in paged:
        if _passes(trials.decoding, fast):
            # A replayed step tells the model a fixed length.
            may_replay = fast.joining and trials.root.longest_shared_row == math.inf
            return replace(fast, replay=may_replay and _passes(trials.replaying, fast))
    own = replace(plain, own_cache=True)
    if _passes(trials.decoding, padded := replace(own, own_padding=True)):
        return padded
    return own if _passes(trials.decoding_alone, own) else None


def _passes(trial: Callable[..., bool], *arguments: object) -> bool:
    try:
        return trial(*arguments)
    except Exception:  # a model can raise anything on a cache, mask or argument that it was not written for
        logger.debug("A fast path does not suit this model.", exc_info=True)
        return False


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() < 1e-4 * expected.abs().max())


class _Trials:
    def __init__(self, miniature: Model) -> None:
        self._miniature, self._own_logits = miniature, partial(own_logits, miniature)
        for buffer in miniature.buffers(recurse=False):  # such as Marian's bias of the logits, which starts at zero
            buffer += torch.arange(buffer.numel()).view(buffer.shape) % 3
        sources = {name: MemoryTensor(tensor) for name, tensor in miniature.state_dict().items()}
        self._structure = find_structure(miniature, sources)
        self._encoder_decoder = self._structure.is_encoder_decoder
        self._start = TOKENS[:1] if self._encoder_decoder else []
        self._examples = [Example(ids, ids[::-1] if self._encoder_decoder else ids) for ids in _SEQUENCES]
        self.root = fallback = Root(miniature, self._structure, FastPaths())
        self._scores = torch.cat([score_examples([example], fallback, _CPU).logprobs for example in self._examples])
        self._moves = [(parents, TOKENS[4 * at :][: len(parents)]) for at, parents in enumerate(_PARENTS)]
        rows: list[tuple[int, list[int]]] = [(0, []), (1, [])]
        for parents, tokens in self._moves:
            rows = [(rows[at][0], [*rows[at][1], token]) for at, token in zip(parents, tokens, strict=True)]
        self._logits = torch.stack([self._own_logits(_SEQUENCES[at], tokens)[0, -1] for at, tokens in rows])
        replies = zip(_LONG_AND_SHORT, (TOKENS[3:5], TOKENS[4:5]), strict=True)
        self._next_logits = torch.stack([self._own_logits(prompt, reply)[0, -1] for prompt, reply in replies])

    def sees_the_future(self) -> bool:
        one, other = (self._own_logits(_SEQUENCES[1], [token])[0, :-1] for token in TOKENS[:2])
        return bool((one - other).abs().max() > 1e-2 * one.abs().max())

    def head(self, kind: TailKind) -> bool:
        """Whether the logits are the head's output after such a tail. It is amplified, so that any soft cap shows."""
        head = self._miniature.get_output_embeddings()
        outputs: list[Tensor] = []

        def amplify(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
            outputs.append(output * torch.logspace(0, 4, output.shape[1])[:, None])
            return outputs[-1].clone()

        known = head.register_forward_hook(lambda _, __, output: known_output(kind, output))
        with known, torch.set_grad_enabled(kind == "curve"):
            measured = self._own_logits(_SEQUENCES[1], [])
        if kind == "curve" and measured.requires_grad:  # a learned scale would get no gradient
            return False
        tail = measured_tail(kind, measured)
        with head.register_forward_hook(amplify):
            logits = self._own_logits(_SEQUENCES[1], TOKENS[:6])
        expected = tail.apply_(outputs[0] + (0 if tail.bias is None else tail.bias))
        agrees = type(head) is nn.Linear and len(outputs) == 1 and torch.allclose(logits, expected, 1e-5, 1e-6)
        return agrees and self.scoring(FastPaths(head=True, head_tail=kind))

    def tiling(self) -> bool:
        tile_blocks(self._miniature, self._structure)
        return self.scoring(FastPaths(attention=True, packing=True), tile=9)

    def scoring(self, fast: FastPaths, tile: int | None = None) -> bool:
        root = Root(self._miniature, self._structure, fast)
        return _close(score_examples(self._examples, root, _CPU, tile).logprobs, self._scores)

    def decoding(self, fast: FastPaths) -> bool:
        """Decodes prompts of unequal lengths in one batch, and then with one a step behind the other."""
        if self._encoder_decoder and not fast.shared_cache:
            return False  # The fallback does not mask an encoder's padding.
        if not self._searches(self._new(fast, DeviceContext())):
            return False
        if not fast.joining and not self.root.recurrent:
            return True
        # Recurrent state forgets, so padding that leaks into it shows best after a very short prompt.
        decoding = self._new(fast, context := DeviceContext())
        long, short = self._read(decoding, _LONG_AND_SHORT)
        if fast.joining:
            decoding.step([long], TOKENS[3:4])
            found = decoding.step([long, short], TOKENS[4:5] * 2)
        else:
            found = decoding.step([long, short], TOKENS[4:5] * 2)[1:]
        decoding.close()
        states = context.cache.states.tensors.values() if context.cache else ()
        forecast = sum(block.per_row for block in cache_sizes(self._miniature, self._structure).values())
        return _close(found, self._next_logits[-len(found) :]) and sum(each[0].numel() for each in states) <= forecast

    def decoding_alone(self, fast: FastPaths, limit: BatchLimit = _LIMIT) -> bool:
        decoding = self._new(fast, DeviceContext(), limit)
        rows = self._read(decoding, _LONG_AND_SHORT[:1])
        decoding.step(rows, TOKENS[3:4])
        return _close(decoding.step(rows, TOKENS[4:5]), self._next_logits[:1])

    def checking(self, fast: FastPaths) -> bool:
        """Reads packed prompts in parts, and then a tree whose nodes see their ancestors in the same pass."""
        decoding = PagedDecoding(root := Root(self._miniature, self._structure, fast), DeviceContext(), root, _LIMIT)
        long, short = self._read(decoding, _LONG_AND_SHORT, 8)
        logits = decoding.check(
            [Node(long, TOKENS[3], (0,)), Node(long, TOKENS[4], (0, 1)), Node(short, TOKENS[4], (0,))]
        )
        return _close(logits[1:], self._next_logits)

    def replaying(self, fast: FastPaths) -> bool:
        repeatable = []

        def record(work: Work, fixed: Tensor) -> tuple[Tensor, Replay | None]:
            result, replay = lowering.record(work, fixed)
            repeatable.append(replay is not None)
            return result, replay

        return self._searches(self._new(replace(fast, replay=True), DeviceContext(recorder=record))) and any(repeatable)

    def _new(self, fast: FastPaths, context: DeviceContext, limit: BatchLimit = _LIMIT) -> Decoding:
        root = Root(self._miniature, self._structure, fast)
        if fast.shared_cache and not compat.has_plain_cache(self._miniature.config):
            raise NotImplementedError("its cache has layers of another kind")
        root.scan_chunk = 1  # Otherwise such short prompts would never share a pass.
        return (PagedDecoding if fast.shared_cache else FallbackDecoding)(root, context, root, limit)

    def _read(self, decoding: Decoding, prompts: Sequence[list[int]], most: int | None = None) -> list[Row]:
        rows = [row for ids in prompts if (row := decoding.admit(Prompt(ids, len(self._moves), 2, self._start)))]
        while unread := [row for row in rows if row.unread]:
            decoding.read(unread, most)
        return rows

    def _searches(self, decoding: Decoding) -> bool:
        rows = self._read(decoding, _SEQUENCES[:2], None if self._encoder_decoder else 4)
        for parents, tokens in self._moves:
            rows = decoding.select(rows, parents)
            logits = decoding.step(rows, tokens)
        return _close(logits, self._logits)
