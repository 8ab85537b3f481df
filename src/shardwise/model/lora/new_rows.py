"""Trains the rows of some tokens while the rest of an embedding and head stays frozen, or streamed."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwise.model.structure import NEW_ROWS


def attach_new_rows(module: nn.Module, ids: Sequence[int]) -> None:
    """Give an embedding or a head a trainable parameter that replaces these rows of its weight."""
    assert isinstance(module, nn.Embedding | nn.Linear)
    module.register_parameter(NEW_ROWS, nn.Parameter(torch.empty(len(ids), module.weight.shape[1], device="meta")))
    if isinstance(module, nn.Embedding):
        places = torch.full((len(module.weight),), -1, dtype=torch.int32)  # each token's row of the parameter
        places[list(ids)] = torch.arange(len(ids), dtype=torch.int32)
        module.register_buffer("new_row_places", places, persistent=False)
        module.register_forward_hook(_embed)
    else:
        module.register_buffer("new_row_ids", torch.tensor(ids), persistent=False)
        module.register_forward_hook(_predict)


def _embed(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    places = module.get_buffer("new_row_places")[args[0]]
    rows = torch.embedding(getattr(module, NEW_ROWS), places.clamp(min=0)) * getattr(module, "embed_scale", 1.0)
    return torch.where(places[..., None] >= 0, rows.to(output.dtype), output)


def new_logits(head: nn.Module, hidden: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The columns of the logits whose rows are replaced, and their values."""
    rows = getattr(head, NEW_ROWS, None)
    if rows is None:
        return None, None
    columns, logits = head.get_buffer("new_row_ids"), hidden @ rows.T.to(hidden.dtype)
    return columns, logits + head.bias[columns] if isinstance(head.bias, Tensor) else logits


def _predict(head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    columns, logits = new_logits(head, args[0])
    assert columns is not None and logits is not None
    return output.index_copy(-1, columns, logits.to(output.dtype))
