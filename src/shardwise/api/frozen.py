"""A teacher or a reference: a second model that only scores, inside the budget of the one in training."""

from dataclasses import replace
from typing import Any

import torch

from shardwise.api.opening import open_model
from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError
from shardwise.layouts.apply import LoadedModel
from shardwise.model.spec import ModelSpec
from shardwise.options.model import ModelOptions
from shardwise.options.training import TrainOptions

_RENAMED = 0.005  # the share of tokens that may differ, as spare special tokens do within a family


def open_related(
    given: Any, flag: str, tokenizer: Tokenizer, options: ModelOptions, *, dry_run: bool = False
) -> tuple[ModelSpec, Tokenizer]:
    """Opens another model with this tokenizer. Either may have tokens added after the other's last."""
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


def frozen_beside(student: LoadedModel, spec: ModelSpec, length: int, options: TrainOptions) -> LoadedModel:
    """It computes in the student's precision, on sequences of this `length`. No weight is read yet."""
    model = LoadedModel(replace(spec, trained=frozenset()), torch.float32, autocast=student.root.autocast)
    structure = model.root.structure
    if structure.is_encoder_decoder != student.root.structure.is_encoder_decoder:
        raise ShardwiseError(f"Only one of {spec.name} and the model has an encoder. Give two of the same kind.")
    if structure.context is not None and structure.context < length:
        raise ShardwiseError(
            f"The context of {spec.name} holds {structure.context} tokens, and an example has {length}. "
            "Lower --max-length."
        )
    if options.needs.frozen == "teacher" and not model.root.fast.head:
        raise ShardwiseError(
            f"The logits of {spec.name} do not come from one linear layer, so they cannot be made a chunk at a time.\n"
            "Choose another --teacher-model."
        )
    return model
