"""Random matrices in every format that the Triton kernels read."""

from dataclasses import replace

import torch

from shardwise.formats.gguf.matrix import block_of
from shardwise.kernels.quantise import four_bit_table
from tests.support import packed

_WIDTHS = {f"{bits}-bit integers": bits for bits in (1, 2, 3, 5, 6, 7, 8)}
KINDS = [*packed.KINDS, "TQ2_0", "nf4", "plain", *_WIDTHS]


def least_columns(kind):
    if kind.isupper():
        return block_of(kind)[0]
    return {"nf4": 64, "nvfp4": 16, "plain": 8, "int8": 8, "fp8": 8}.get(kind, 32)


def random_matrix(kind, rows, columns, block=None, dtype=torch.float16):
    if kind == "plain":
        return torch.randn(rows, columns).to(dtype)
    if kind == "nf4":
        codes, scales = packed.random_bytes(rows * columns // 2), torch.rand(rows * columns // 64)
        return packed.four_bits(codes, four_bit_table("nf4"), scales, 64, (rows, columns))
    if bits := _WIDTHS.get(kind):
        group = block[1] if block else 32
        scales = torch.randn(rows, -(-columns // group)) / 2**bits
        zeros = packed.random_bytes(*scales.shape) >> 8 - bits if bits % 2 else None
        return packed.integers(packed.random_bytes(rows, columns * bits // 8), scales, zeros, bits, columns, group)
    return packed.random_packed(kind, rows, columns, block)


def moved(matrix, device):
    if isinstance(matrix, torch.Tensor):
        return matrix.to(device)
    return replace(matrix, **{name: part.to(device) for name, part in vars(matrix).items() if torch.is_tensor(part)})
