"""Trains the rows of new tokens while the rest of an embedding and head stays frozen, or streamed."""

from functools import partial

import torch
from torch import Tensor, nn

NEW_ROWS = "new_rows"


def attach_new_rows(module: nn.Module, ids: range) -> None:
    """Give an embedding or a head a trainable parameter that replaces these rows of its weight."""
    assert isinstance(module, nn.Embedding | nn.Linear)
    module.register_parameter(NEW_ROWS, nn.Parameter(torch.empty(len(ids), module.weight.shape[1], device="meta")))
    vars(module)["first_new_row"] = ids.start
    module.register_forward_hook(partial(_embed, ids) if isinstance(module, nn.Embedding) else _predict)


def _embed(ids: range, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    index = args[0] - ids.start
    inside = index.clamp(0, len(ids) - 1)
    rows = torch.embedding(getattr(module, NEW_ROWS), inside) * getattr(module, "embed_scale", 1.0)
    return torch.where((index == inside)[..., None], rows.to(output.dtype), output)


def new_logits(head: nn.Module, hidden: Tensor) -> tuple[slice, Tensor | None]:
    """The columns of the logits that belong to the new tokens, and their values."""
    rows = getattr(head, NEW_ROWS, None)
    if rows is None:
        return slice(0, 0), None
    first = vars(head)["first_new_row"]
    columns, logits = slice(first, first + len(rows)), hidden @ rows.T.to(hidden.dtype)
    return columns, logits + head.bias[columns] if isinstance(head.bias, Tensor) else logits


def _predict(head: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    columns, logits = new_logits(head, args[0])
    assert logits is not None
    return output.slice_scatter(logits.to(output.dtype), -1, columns.start, columns.stop)
