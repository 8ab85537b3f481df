"""Tries each fast path on a small random twin of a model, and trusts those that match its own forward."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.checkpoint.sources import MemoryTensor
from shardwise.errors import ShardwiseError
from shardwise.kernels import tape
from shardwise.model import internals
from shardwise.model.anatomy import Anatomy, find_anatomy
from shardwise.model.attention import use_shared_attention
from shardwise.model.blueprint import Blueprint
from shardwise.model.decoding import SharedDecoding
from shardwise.model.examples import Example
from shardwise.model.fixed_decoding import FixedDecoding
from shardwise.model.internals import Model
from shardwise.model.replay import Work
from shardwise.model.root import FastPaths, Root
from shardwise.model.scoring import score_examples
from shardwise.model.twin import TOKENS, build_twin

logger = logging.getLogger(__name__)

# Longer than the twin's windows, of unequal lengths, and two with the same beginning.
_SEQUENCES = [[TOKENS[i * step % len(TOKENS)] for i in range(size)] for step, size in ((3, 11), (5, 7))]
_SEQUENCES.append(_SEQUENCES[0][:4] + _SEQUENCES[1][1:])
# A beam search on the first two, in which beams branch, change places and die. Its last step is a replay.
_PARENTS = [[0, 0, 1, 1], [1, 0, 3, 3], [0, 0, 3, 2], [1, 0, 2, 3], [1, 3, 2]]


def probe(blueprint: Blueprint, anatomy: Anatomy) -> FastPaths:
    with torch.no_grad():
        try:
            twin = build_twin(blueprint, anatomy)
            trials = _Trials(twin)
        except Exception:  # an architecture can object to a small config in any way
            logger.debug("No small twin of %s could be run.", blueprint.name, exc_info=True)
            return FastPaths()
        if trials.sees_the_future():
            raise ShardwiseError(
                f"{blueprint.name} lets a token see those after it, as an encoder such as BERT does.\n"
                "Use a causal or encoder-decoder language model."
            )
        head = _passes(trials.head) and _passes(partial(trials.scoring, FastPaths(head=True)))
        use_shared_attention(twin)
        attention = _passes(trials.decoding)
        attention = attention and _passes(partial(trials.scoring, FastPaths(attention=True)))
        packed = FastPaths(attention=True, packing=True)
        packing = attention and not anatomy.is_encoder_decoder and _passes(partial(trials.scoring, packed))
        replay = attention and _passes(trials.replaying)
    return FastPaths(attention, packing, head, replay)


def _passes(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
    except Exception:  # likewise to a cache, mask or argument that it was not written for
        logger.debug("A fast path does not suit this model.", exc_info=True)
        return False


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() < 1e-4 * expected.abs().max())


class _Trials:
    def __init__(self, twin: Model) -> None:
        self._twin = twin
        sources = {name: MemoryTensor(tensor) for name, tensor in twin.state_dict().items()}
        self._anatomy = find_anatomy(twin, sources)
        self._paired = self._anatomy.is_encoder_decoder
        self._start = TOKENS[0] if self._paired else None
        self._examples = [Example(ids, ids[::-1] if self._paired else ids) for ids in _SEQUENCES]
        plain = Root(twin, self._anatomy, FastPaths())
        self._scores = torch.cat([score_examples([example], plain).logprobs for example in self._examples])
        self._moves = [(parents, TOKENS[4 * at :][: len(parents)]) for at, parents in enumerate(_PARENTS)]
        rows: list[tuple[int, list[int]]] = [(0, []), (1, [])]
        for parents, tokens in self._moves:
            rows = [(rows[at][0], [*rows[at][1], token]) for at, token in zip(parents, tokens, strict=True)]
        self._logits = torch.stack([self._own_logits(_SEQUENCES[at], tokens)[0, -1] for at, tokens in rows])

    def _own_logits(self, prompt: list[int], tokens: list[int]) -> Tensor:
        inputs = {"input_ids": prompt + tokens}
        if self._start is not None:
            inputs = {"input_ids": prompt, "decoder_input_ids": [self._start, *tokens]}
        logits: Tensor = self._twin(
            **{name: torch.tensor([ids]) for name, ids in inputs.items()}, use_cache=False
        ).logits
        return logits

    def sees_the_future(self) -> bool:
        one, other = (self._own_logits(_SEQUENCES[1], [token])[0, :-1] for token in TOKENS[:2])
        return bool((one - other).abs().max() > 1e-2 * one.abs().max())

    def head(self) -> bool:
        """Are the logits exactly the head's output, even when they are huge, as under no soft cap?"""
        head = self._twin.get_output_embeddings()
        outputs: list[Tensor] = []

        def amplify(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
            outputs.append(output * 100)
            return outputs[-1].clone()

        with head.register_forward_hook(amplify):
            logits = self._own_logits(_SEQUENCES[1], [])
        return type(head) is nn.Linear and len(outputs) == 1 and torch.equal(outputs[0], logits)

    def scoring(self, fast: FastPaths) -> bool:
        return _close(score_examples(self._examples, Root(self._twin, self._anatomy, fast)).logprobs, self._scores)

    def decoding(self) -> bool:
        return self._decodes(SharedDecoding, Root(self._twin, self._anatomy, FastPaths(attention=True)))

    def replaying(self) -> bool:
        root, repeatable = Root(self._twin, self._anatomy, FastPaths(attention=True)), []

        def record(work: Work, fixed: Tensor) -> tuple[Tensor, tape.Replay | None]:
            result, replay = tape.record(work, fixed)
            repeatable.append(replay is not None)
            return result, replay

        root.recorder = record
        return self._decodes(FixedDecoding, root) and any(repeatable)

    def _decodes(self, kind: type[SharedDecoding], root: Root) -> bool:
        decoding = kind(root, root, 2 * len(self._moves), 12)
        logits = decoding.start(_SEQUENCES[:2], self._start)
        for parents, tokens in self._moves:
            decoding.select(parents)
            logits = decoding.step(tokens)
        return internals.has_only_key_value_layers(self._twin.config) and _close(logits, self._logits)
