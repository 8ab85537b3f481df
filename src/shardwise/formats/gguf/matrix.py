"""GGUF's quantised blocks, as rows of the file's own bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from shardwise.errors import import_extra
from shardwise.formats.fp4.matrix import e2m1_values, times_power_of_two
from shardwise.kernels.matrix import PackedMatrix, Packing, has_dense_rows


def gguf_library() -> ModuleType:
    return import_extra("gguf", "gguf")


@cache
def block_of(kind: str) -> tuple[int, int]:
    """How many numbers and bytes a block of this type has."""
    gguf = gguf_library()
    numbers, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return numbers, size


@cache
def _table(kind: str) -> Tensor | None:
    """The signed bytes that an IQ type's codes stand for."""
    if not kind.startswith("IQ"):
        return None
    known = getattr(gguf_library().quants, "IQ4_NL" if kind == "IQ4_XS" else kind)
    known.init_grid()
    return torch.tensor(known.kvalues if known.grid is None else known.grid, device="cpu").to(torch.int8)


@dataclass(frozen=True)
class GgufBlocks(PackedMatrix):
    """The codes are uint8 [rows, bytes of a row], and `kind` is GGUF's name for their type, such as "Q4_K"."""

    kind: str

    def __post_init__(self) -> None:
        if (self.codes.dtype, self.codes.ndim) != (torch.uint8, 2) or self.codes.shape[1] % block_of(self.kind)[1]:
            raise ValueError(f"{self.codes.dtype} {list(self.codes.shape)} is not rows of {self.kind} blocks")

    @property
    def stored_shape(self) -> tuple[int, int]:
        numbers, size = block_of(self.kind)
        return self.codes.shape[0], self.codes.shape[1] // size * numbers

    @property
    def packing(self) -> Packing | None:
        return Packing(self.kind, self.codes.stride(0), table=_table(self.kind)) if has_dense_rows(self.codes) else None

    def torch_widened(self) -> Tensor:
        if widen := IN_TORCH.get(self.kind):
            return widen(self.codes.reshape(-1, block_of(self.kind)[1])).view(self.stored_shape)
        gguf = gguf_library()
        numbers = gguf.dequantize(self.codes.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[self.kind])
        return torch.from_numpy(numbers).to(self.codes.device)


def _half(blocks: Tensor, at: int) -> Tensor:
    """The float16 at this offset of each block, as float32 [blocks, 1]."""
    return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Splits bytes into fields. Each `run` bytes give all their lowest fields first, then all their next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    shifted: Tensor = packed.unflatten(1, (-1, 1, run)) >> shifts[:, None]
    return shifted.bitwise_and_((1 << bits) - 1).flatten(1)


def _q8_0(blocks: Tensor) -> Tensor:
    return blocks[:, 2:].view(torch.int8).float().mul_(_half(blocks, 0))


def _q4_0(blocks: Tensor) -> Tensor:
    return _fields(blocks[:, 2:], 4, 16).float().sub_(8).mul_(_half(blocks, 0))


def _q5_0(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, 6:], 4, 16).add_(_fields(blocks[:, 2:6], 1, 1), alpha=16)
    return codes.float().sub_(16).mul_(_half(blocks, 0))


def _mxfp4(blocks: Tensor) -> Tensor:
    numbers = e2m1_values(blocks.device).index_select(0, _fields(blocks[:, 1:], 4, 16).flatten().int())
    return times_power_of_two(numbers.view(-1, 32), blocks[:, :1])


def _scaled_less_minimum(blocks: Tensor, codes: Tensor) -> Tensor:
    """Each 32 codes have a 6-bit scale and a 6-bit minimum. The last four of each are split over two bytes."""
    first, rest = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    both = torch.cat([(first & 63).unflatten(1, (2, 4)), (rest | first >> 6 << 4).unflatten(1, (2, 4))], 2)
    scales, minimums = both[:, 0] * _half(blocks, 0), both[:, 1] * _half(blocks, 2)
    return codes.reshape(-1, 8, 32).float().mul_(scales[..., None]).sub_(minimums[..., None])


def _q4_k(blocks: Tensor) -> Tensor:
    return _scaled_less_minimum(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Tensor:
    return _scaled_less_minimum(blocks, _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16))


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, :128], 4, 64).add_(_fields(blocks[:, 128:192], 2, 32), alpha=16)
    scales = blocks[:, 192:208].view(torch.int8) * _half(blocks, 208)
    return codes.reshape(-1, 16, 16).float().sub_(32).mul_(scales[..., None])


IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "MXFP4": _mxfp4,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
"""Each widens uint8 [blocks, bytes] on any device. Without a kernel, gguf dequantises other types on the host."""
