"""Tries each fast path on a small random miniature of a model, and trusts those that match its own forward."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardwise import hf_internals
from shardwise.errors import ShardwiseError
from shardwise.examples import Example
from shardwise.hf_internals import Model
from shardwise.layers.attention import use_shared_attention
from shardwise.layers.experts import use_sourced_experts
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, find_structure
from shardwise.replay import cpu_graph
from shardwise.replay.step import Work
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.decoding import SharedDecoding
from shardwise.runtime.miniature import TOKENS, build_miniature
from shardwise.runtime.root import FastPaths, Root
from shardwise.runtime.scoring import score_examples
from shardwise.runtime.static_decoding import StaticDecoding
from shardwise.weights.sources import MemoryTensor

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# These are longer than the miniature's sliding windows and of unequal lengths, and two share a prefix.
_SEQUENCES = [[TOKENS[i * step % len(TOKENS)] for i in range(size)] for step, size in ((3, 11), (5, 7))]
_SEQUENCES.append(_SEQUENCES[0][:4] + _SEQUENCES[1][1:])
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
        head = _passes(trials.head) and _passes(partial(trials.scoring, FastPaths(head=True)))
        use_shared_attention(miniature)
        attention = _passes(trials.decoding)
        attention = attention and _passes(partial(trials.scoring, FastPaths(attention=True)))
        packed = FastPaths(attention=True, packing=True)
        packing = attention and not structure.is_encoder_decoder and _passes(partial(trials.scoring, packed))
        replay = attention and _passes(trials.replaying)
    return FastPaths(attention, packing, head, replay, experts=experts)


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
        self._miniature = miniature
        sources = {name: MemoryTensor(tensor) for name, tensor in miniature.state_dict().items()}
        self._structure = find_structure(miniature, sources)
        self._encoder_decoder = self._structure.is_encoder_decoder
        self._start = TOKENS[0] if self._encoder_decoder else None
        self._examples = [Example(ids, ids[::-1] if self._encoder_decoder else ids) for ids in _SEQUENCES]
        fallback = Root(miniature, self._structure, FastPaths())
        self._scores = torch.cat([score_examples([example], fallback, _CPU).logprobs for example in self._examples])
        self._moves = [(parents, TOKENS[4 * at :][: len(parents)]) for at, parents in enumerate(_PARENTS)]
        rows: list[tuple[int, list[int]]] = [(0, []), (1, [])]
        for parents, tokens in self._moves:
            rows = [(rows[at][0], [*rows[at][1], token]) for at, token in zip(parents, tokens, strict=True)]
        self._logits = torch.stack([self._own_logits(_SEQUENCES[at], tokens)[0, -1] for at, tokens in rows])

    def _own_logits(self, prompt: list[int], tokens: list[int]) -> Tensor:
        inputs = {"input_ids": prompt + tokens}
        if self._start is not None:
            inputs = {"input_ids": prompt, "decoder_input_ids": [self._start, *tokens]}
        logits: Tensor = self._miniature(
            **{name: torch.tensor([ids]) for name, ids in inputs.items()}, use_cache=False
        ).logits
        return logits

    def sees_the_future(self) -> bool:
        one, other = (self._own_logits(_SEQUENCES[1], [token])[0, :-1] for token in TOKENS[:2])
        return bool((one - other).abs().max() > 1e-2 * one.abs().max())

    def head(self) -> bool:
        """Whether the logits are exactly the head's output. The output is amplified, so that a soft cap shows."""
        head = self._miniature.get_output_embeddings()
        outputs: list[Tensor] = []

        def amplify(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
            outputs.append(output * 100)
            return outputs[-1].clone()

        with head.register_forward_hook(amplify):
            logits = self._own_logits(_SEQUENCES[1], [])
        return type(head) is nn.Linear and len(outputs) == 1 and torch.equal(outputs[0], logits)

    def scoring(self, fast: FastPaths) -> bool:
        root = Root(self._miniature, self._structure, fast)
        return _close(score_examples(self._examples, root, _CPU).logprobs, self._scores)

    def decoding(self) -> bool:
        return self._decodes(SharedDecoding, DeviceContext())

    def replaying(self) -> bool:
        repeatable = []

        def record(work: Work, fixed: Tensor) -> tuple[Tensor, cpu_graph.Replay | None]:
            result, replay = cpu_graph.record(work, fixed)
            repeatable.append(replay is not None)
            return result, replay

        return self._decodes(StaticDecoding, DeviceContext(recorder=record)) and any(repeatable)

    def _decodes(self, kind: type[SharedDecoding], context: DeviceContext) -> bool:
        root = Root(self._miniature, self._structure, FastPaths(attention=True))
        decoding = kind(root, context, root, 2 * len(self._moves), 12)
        logits = decoding.start(_SEQUENCES[:2], self._start)
        for parents, tokens in self._moves:
            decoding.select(parents)
            logits = decoding.step(tokens)
        return hf_internals.has_only_key_value_layers(self._miniature.config) and _close(logits, self._logits)
