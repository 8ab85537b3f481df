"""Packed matrices of random codes, whose numbers are finite and of the order of 1."""

import torch

from shardwise.formats.gguf.matrix import block_of
from shardwise.formats.gguf.source import GgufSource
from shardwise.kernels.matrix import PackedMatrix
from shardwise.weights.sources import MemoryTensor

# Where each GGUF block has its float16 scales, and how large they may be. The last three have theirs in other forms.
_HALVES = {
    "Q8_0": ([0], 1 / 128),
    "Q4_0": ([0], 1 / 8),
    "Q4_1": ([0, 2], 1 / 8),
    "Q5_0": ([0], 1 / 16),
    "Q5_1": ([0, 2], 1 / 16),
    "Q2_K": ([80, 82], 1 / 32),
    "Q3_K": ([108], 1 / 128),
    "Q4_K": ([0, 2], 1 / 512),
    "Q5_K": ([0, 2], 1 / 1024),
    "Q6_K": ([208], 1 / 4096),
    "TQ2_0": ([64], 1),
    "IQ4_NL": ([0], 1 / 128),
    "IQ4_XS": ([0], 1 / 4096),
    "IQ1_S": ([0], 1 / 16),
    **dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], ([0], 1 / 256)),
    **dict.fromkeys(["IQ1_M", "MXFP4", "NVFP4"], ([], None)),
}
GGUF_KINDS = [kind for kind in _HALVES if kind != "TQ2_0"]
"""Those that the C kernels read."""
KINDS = ["int4", "symmetric int4", "int8", "fp8", "mxfp4", "nvfp4", *GGUF_KINDS]


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def eight_bits(codes, scales, block):
    return PackedMatrix("int8" if codes.dtype == torch.int8 else "fp8", codes, tuple(codes.shape), scales, tuple(block))


def fp4(codes, scales, divisor=None):
    name, width = ("mxfp4", 32) if divisor is None else ("nvfp4", 16)
    return PackedMatrix(name, codes, (len(codes), 2 * codes.shape[1]), scales, (1, width), divisor)


def four_bits(codes, table, scales, block, shape, transposed=False):
    return PackedMatrix("four_bits", codes, shape, scales, (1, block), table, transposed=transposed)


def gguf_matrix(codes, kind):
    return GgufSource(MemoryTensor(codes), kind).matrix({"codes": codes}, len(codes))


def integers(codes, scales, zeros, bits, columns, group):
    return PackedMatrix("uint8" if bits == 8 else f"int{bits}", codes, (len(codes), columns), scales, (1, group), zeros)


def random_packed(kind, rows, columns, block=None):
    if kind == "mxfp4":
        return fp4(random_bytes(rows, columns // 2), random_bytes(rows, columns // 32) % 4 + 122)
    if kind == "nvfp4":
        scales = (random_bytes(rows, columns // 16) % 127).view(torch.float8_e4m3fn)
        return fp4(random_bytes(rows, columns // 2), scales, torch.tensor([[1024.0]]))
    if kind in _HALVES:
        return gguf_matrix(_random_blocks(kind, rows * columns).view(rows, -1), kind)
    if kind.endswith("int4"):
        group = block[1] if block else 32
        scales = torch.randn(rows, -(-columns // group)) / 16
        zeros = random_bytes(*scales.shape) % 16 if kind == "int4" else None
        return integers(random_bytes(rows, columns // 2), scales, zeros, 4, columns, group)
    block, codes = block or (1, columns), random_bytes(rows, columns)
    scales = torch.randn(-(-rows // block[0]), -(-columns // block[1])) / 256
    if kind == "int8":
        return eight_bits(codes.view(torch.int8), scales, block)
    return eight_bits(codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn), scales, block)


def _random_blocks(kind, numbers):
    blocks = random_bytes(numbers // block_of(kind)[0], block_of(kind)[1])
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 4 + 122
    if kind == "NVFP4":
        blocks[:, :4] %= 48
    if kind == "IQ1_M":  # these four bits are the sign and the top of the exponent
        blocks[:, 55] = blocks[:, 55] & 0x8F | 0x20
    offsets, largest = _HALVES[kind]
    for at in offsets:
        blocks[:, at : at + 2] = ((torch.rand(len(blocks), 1) * 2 - 1) * largest).half().view(torch.uint8)
    return blocks
