"""Finds the tokens that a model has rows for and has never learned, as a base model's chat tokens often are."""

from collections.abc import Collection
from itertools import compress

import torch
from torch.nn import functional

from shardwise.model.edits import token_matrices
from shardwise.model.spec import ModelSpec

_ALIKE, _IDENTICAL = 0.99, 0.9999  # the cosine of two rows
_NEAR_ZERO = 0.01  # of an ordinary row's length
_COMPARED = 256


def untrained_tokens(spec: ModelSpec, used: Collection[int], added: Collection[int], *, chats: bool) -> set[int]:
    """Those of the `used` tokens whose row in the embedding or head is zero, or like that of another `added` token.

    LoRA on the blocks can neither read such a token nor predict it. A model that `chats` already has learned to tell
    rows apart that are merely alike.
    """
    model, found = spec.skeleton(), set[int]()
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)  # its row is zero on purpose
    for source in {spec.sources[name] for name in token_matrices(model)}:
        asked = sorted(index for index in used if index < source.length)
        if not (asked and source.has_numbers):
            continue
        others = sorted(index for index in {*added} - {*asked} if index < source.length)[:_COMPARED]
        rows = source.gather(asked + others).to("cpu", torch.float32)
        ordinary = source.gather(range(0, source.length, source.length // 16 + 1)).to("cpu", torch.float32)
        directions = functional.normalize(rows, dim=1)
        twinned = (directions[: len(asked)] @ directions.T > (_IDENTICAL if chats else _ALIKE)).sum(1) > 1
        empty = rows[: len(asked)].norm(dim=1) < _NEAR_ZERO * ordinary.norm(dim=1).median()
        untrained = twinned | (empty & torch.tensor([index != padding for index in asked]))
        found.update(compress(asked, untrained))
    return found
