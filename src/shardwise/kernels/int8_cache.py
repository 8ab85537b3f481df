"""Keys and values in 8 bits. A head's row has a code for each number, and then a bfloat16 scale for each group."""

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 16
"""This many numbers share a scale, so that a key's few large channels cost the others no precision."""
BYTES = 1 + 2 / GROUP


def quantised(rows: Tensor) -> Tensor:
    """Rounding a scale cannot take a code past 127. A NaN or an infinity lives on in its scale."""
    groups = pad(rows.float(), (0, -rows.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1).clamp(min=1e-30) / 127).bfloat16()
    codes = (groups / scales[..., None]).round().to(torch.int8).flatten(-2)
    return torch.cat([codes[..., : rows.shape[-1]], scales.contiguous().view(torch.int8)], -1)


def width_of(rows: Tensor) -> int:
    """Counts the numbers in a row of the cache, whether it is quantised or not."""
    size = rows.shape[-1]
    return size - 2 * -(-size // (GROUP + 2)) if rows.dtype == torch.int8 else size


def restored(rows: Tensor, dtype: torch.dtype) -> Tensor:
    if rows.dtype != torch.int8:
        return rows
    width = width_of(rows)
    scales = rows[..., width:].contiguous().view(torch.bfloat16).float()
    return (rows[..., :width] * scales.repeat_interleave(GROUP, -1)[..., :width]).to(dtype)
