"""A teacher or a reference: a second model that only scores, inside the budget of the one in training."""

from dataclasses import replace
from typing import Any

import torch

from shardwise.api.opening import open_model
from shardwise.compat import Tokenizer
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.layouts.apply import Layout
from shardwise.machine.allocator import release_memory
from shardwise.model.spec import ModelSpec
from shardwise.options.model import ModelOptions
from shardwise.planning.plan import Plan
from shardwise.runtime.assembly import assemble
from shardwise.runtime.root import Root
from shardwise.runtime.runner import Runner

_RENAMED = 0.005  # the share of tokens that may differ, as spare special tokens do within a family


def open_related(
    given: Any, flag: str, tokenizer: Tokenizer, options: ModelOptions, *, dry_run: bool = False
) -> tuple[ModelSpec, Tokenizer]:
    """Another model with this tokenizer. Either may have tokens added after the other's last."""
    in_memory = getattr(given, "name_or_path", None) == ""  # it has no tokenizer to compare
    opened = open_model(
        given,
        ModelOptions(trust_remote_code=options.trust_remote_code),
        tokenizer if in_memory else None,
        dry_run=dry_run,
    )
    fewer, more = sorted((opened.tokenizer.get_vocab(), tokenizer.get_vocab()), key=len)
    differing = sum(more.get(token) != index for token, index in fewer.items())
    if differing > _RENAMED * len(fewer):
        raise ShardwiseError(
            f"{opened.spec.name} has another tokenizer than the model: {differing:,} tokens differ.\n"
            f"Give {flag} a model of the same family."
        )
    return opened.spec, opened.tokenizer


def frozen_spec(given: Any, flag: str, vocabulary: Vocabulary, options: ModelOptions, *, dry_run: bool) -> ModelSpec:
    spec, tokenizer = open_related(given, flag, vocabulary.tokenizer, options, dry_run=dry_run)
    if len(tokenizer) < len(vocabulary.tokenizer):
        token = vocabulary.tokenizer.convert_ids_to_tokens(len(tokenizer))
        raise ShardwiseError(
            f"{spec.name} does not know the token {token}, which the model or its chat template has.\n"
            f"Give {flag} a model that does, or use a --chat-template that adds no tokens."
        )
    return spec


class Frozen:
    def __init__(self, spec: ModelSpec, student: Root, length: int) -> None:
        """It computes in the student's precision. No weight is read yet."""
        self.spec = spec = replace(spec, trained=frozenset())
        self.root = assemble(spec, torch.float32, autocast=student.autocast)
        self._layout, structure = Layout(self.root, spec.sources), self.root.structure
        if structure.is_encoder_decoder != student.structure.is_encoder_decoder:
            raise ShardwiseError(f"Only one of {spec.name} and the model has an encoder. Give two of the same kind.")
        if structure.context is not None and structure.context < length:
            raise ShardwiseError(
                f"The context of {spec.name} holds {structure.context} tokens, and an example has {length}. "
                "Lower --max-length."
            )

    def runner(self, plan: Plan) -> Runner:
        self._layout.apply(replace(plan, frugal=True))
        return Runner(self.root, self._layout.context, plan.settings.limit)

    def release(self) -> None:
        self._layout.release()
        release_memory()
