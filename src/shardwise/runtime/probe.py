"""Tries each fast path on a small random miniature of a model, and trusts those that match its own forward."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.compat import Model
from shardwise.errors import ShardwiseError
from shardwise.kernels import lowering
from shardwise.kernels.replay.cpu_graph import Replay
from shardwise.kernels.replay.step import Work
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, find_structure
from shardwise.runtime.cache_sizes import cache_sizes
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.decode.decoding import Decoding, FallbackDecoding, SharedDecoding
from shardwise.runtime.decode.hybrid_decoding import HybridDecoding
from shardwise.runtime.decode.pooled_decoding import Node, PooledDecoding
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.attention.interface import use_shared_attention
from shardwise.runtime.layers.experts import use_sourced_experts
from shardwise.runtime.layers.head_tail import TailKind, known_output, measured_tail
from shardwise.runtime.limits import CacheShape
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
        experts = has_experts and _passes(partial(trials.scoring, FastPaths()))
        use_sourced_experts(miniature, used=experts)
        head = _head_paths(trials)
        use_shared_attention(miniature)
        if (fast := _attention_paths(trials, structure)) is None:
            compat.use_attention(miniature, "eager")
            fast = FastPaths(own_padding=_passes(partial(trials.decoding, FallbackDecoding, FastPaths())))
    return replace(fast, head=head.head, head_tail=head.head_tail, experts=experts)


def _head_paths(trials: "_Trials") -> FastPaths:
    for kind in get_args(TailKind):
        fast = FastPaths(head=True, head_tail=kind)
        if _passes(partial(trials.head, kind)) and _passes(partial(trials.scoring, fast)):
            return fast
    return FastPaths()


def _attention_paths(trials: "_Trials", structure: Structure) -> FastPaths | None:
    """None if our attention does not suit the model. Scoring and decoding are judged apart."""
    plain = FastPaths(attention=True)
    fast = _passes(partial(trials.scoring, plain)) and _decoding_paths(trials, plain)
    if not fast:
        return None
    may_pack = not structure.is_encoder_decoder and not trials.root.recurrent
    packing = may_pack and _passes(partial(trials.scoring, replace(plain, packing=True)))
    may_join = packing and fast.shared_cache and trials.root.longest_shared_row == math.inf
    return replace(fast, packing=packing, joining=may_join and _passes(trials.joining))


def _decoding_paths(trials: "_Trials", plain: FastPaths) -> FastPaths | None:
    if trials.root.recurrent:
        for fast in (plain, replace(plain, whole_prompts=True)):
            if _passes(partial(trials.decoding, HybridDecoding, fast)):
                return fast
    elif _passes(partial(trials.decoding, SharedDecoding, plain)):
        # A replayed step pads each row to a fixed length.
        return replace(plain, replay=trials.root.longest_shared_row == math.inf and _passes(trials.replaying))
    own = replace(plain, own_cache=True)
    if _passes(partial(trials.decoding, FallbackDecoding, own)):
        return replace(own, own_padding=True)
    return own if _passes(trials.decoding_alone) else None


def _passes(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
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
        self._start = TOKENS[0] if self._encoder_decoder else None
        self._examples = [Example(ids, ids[::-1] if self._encoder_decoder else ids) for ids in _SEQUENCES]
        self.root = fallback = Root(miniature, self._structure, FastPaths())
        self._scores = torch.cat([score_examples([example], fallback, _CPU).logprobs for example in self._examples])
        self._moves = [(parents, TOKENS[4 * at :][: len(parents)]) for at, parents in enumerate(_PARENTS)]
        rows: list[tuple[int, list[int]]] = [(0, []), (1, [])]
        for parents, tokens in self._moves:
            rows = [(rows[at][0], [*rows[at][1], token]) for at, token in zip(parents, tokens, strict=True)]
        self._logits = torch.stack([self._own_logits(_SEQUENCES[at], tokens)[0, -1] for at, tokens in rows])
        self._next_logits = torch.stack([self._own_logits(prompt, TOKENS[3:4])[0, -1] for prompt in _LONG_AND_SHORT])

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

        with (
            torch.set_grad_enabled(kind == "curve"),
            head.register_forward_hook(lambda _, __, output: known_output(kind, output)),
        ):
            measured = self._own_logits(_SEQUENCES[1], [])
        if kind == "curve" and measured.requires_grad:  # a learned scale would get no gradient
            return False
        tail = measured_tail(kind, measured)
        with head.register_forward_hook(amplify):
            logits = self._own_logits(_SEQUENCES[1], TOKENS[:6])
        expected = tail.apply_(outputs[0] + (0 if tail.bias is None else tail.bias))
        return type(head) is nn.Linear and len(outputs) == 1 and torch.allclose(logits, expected, 1e-5, 1e-6)

    def scoring(self, fast: FastPaths) -> bool:
        root = Root(self._miniature, self._structure, fast)
        return _close(score_examples(self._examples, root, _CPU).logprobs, self._scores)

    def decoding(self, kind: type[SharedDecoding | FallbackDecoding], fast: FastPaths) -> bool:
        """Prompts of unequal lengths, in one batch."""
        decoding = self._new(kind, fast, DeviceContext())
        if not self._decodes(decoding):
            return False
        if not self.root.recurrent:
            return True
        # Recurrent state forgets, so padding that leaks into it shows best after a very short prompt.
        decoding = self._new(kind, fast, DeviceContext())
        decoding.start(_LONG_AND_SHORT, None)
        return _close(decoding.step(TOKENS[3:4] * 2), self._next_logits) and self._forecasts_state(decoding)

    def _forecasts_state(self, decoding: Decoding) -> bool:
        forecast = sum(block.per_row for block in cache_sizes(self._miniature, self._structure).values())
        return not isinstance(decoding, HybridDecoding) or decoding.state_per_row() <= forecast

    def decoding_alone(self) -> bool:
        decoding = self._new(FallbackDecoding, FastPaths(), DeviceContext())
        decoding.start(_LONG_AND_SHORT[:1], self._start)
        return _close(decoding.step(TOKENS[3:4]), self._next_logits[:1])

    def joining(self) -> bool:
        """Prompts that are read in parts, and then a tree whose nodes see their ancestors in the same pass."""
        root = Root(self._miniature, self._structure, FastPaths(attention=True))
        decoding = PooledDecoding(root, DeviceContext(), root, CacheShape(2, 16), 8)
        decoding.start([_LONG_AND_SHORT[0][:-1], _LONG_AND_SHORT[1]])
        last, token = _LONG_AND_SHORT[0][-1], TOKENS[3]
        logits = decoding.check([Node(0, last, (0,)), Node(0, token, (0, 1)), Node(1, token, (0,))])
        return _close(logits[1:], self._next_logits)

    def replaying(self) -> bool:
        repeatable = []

        def record(work: Work, fixed: Tensor) -> tuple[Tensor, Replay | None]:
            result, replay = lowering.record(work, fixed)
            repeatable.append(replay is not None)
            return result, replay

        decoding = self._new(SharedDecoding, FastPaths(attention=True, replay=True), DeviceContext(recorder=record))
        return self._decodes(decoding) and any(repeatable)

    def _new(self, kind: type[SharedDecoding | FallbackDecoding], fast: FastPaths, context: DeviceContext) -> Decoding:
        root = Root(self._miniature, self._structure, fast)
        if issubclass(kind, FallbackDecoding):
            return kind(root, context, root)
        if not compat.has_plain_cache(self._miniature.config):
            raise NotImplementedError("its cache has layers of another kind")
        return kind(root, context, root, 2 * len(self._moves), 12)

    def _decodes(self, decoding: Decoding) -> bool:
        if self._encoder_decoder and isinstance(decoding, FallbackDecoding):
            return False  # it does not mask an encoder's padding
        logits = decoding.start(_SEQUENCES[:2], self._start)
        for parents, tokens in self._moves:
            decoding.select(parents)
            logits = decoding.step(tokens)
        return _close(logits, self._logits)
