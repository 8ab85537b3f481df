"""The trained layers that PEFT does not supply: LoRA on a bare parameter, and the rows of new tokens.

A bare parameter is a stack of experts or a router's matrix. Rows are trained while the rest of their embedding and
head stays frozen, or streamed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.model.structure import NEW_ROWS


class ParameterLora(nn.Module):
    """The update is `scale * left @ right`, for each expert if the parameter is a stack."""

    def __init__(self, shape: torch.Size, rank: int, scale: float) -> None:
        super().__init__()
        *experts, rows, columns = shape
        self.left = nn.Parameter(torch.empty(*experts, rows, rank, device="meta"))
        self.right = nn.Parameter(torch.empty(*experts, rank, columns, device="meta"))
        self.scale = scale


def lora_of(module: nn.Module, name: str) -> ParameterLora | None:
    lora = module._modules.get(f"lora_{name}")
    return lora if isinstance(lora, ParameterLora) else None


def attach_lora(module: Any, name: str, rank: int, scale: float) -> None:
    """Our experts apply a stack's update themselves. A single matrix is given to its module with the update added."""
    shape, forward = module.get_parameter(name).shape, module.forward
    module.add_module(f"lora_{name}", lora := ParameterLora(shape, rank, scale))

    def with_update(*args: Any, **kwargs: Any) -> Any:
        frozen: Tensor = module._parameters[name]
        module._parameters[name] = frozen + (lora.scale * lora.left @ lora.right).to(frozen.dtype)
        try:
            return forward(*args, **kwargs)
        finally:
            module._parameters[name] = frozen

    if len(shape) == 2:
        compat.attach(module, forward=with_update)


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
