"""GGUF's quantised blocks, as rows of the file's own bytes."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import import_extra
from shardwise.kernels.encoding import ENCODED, dequantised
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
def _table(kind: str, device: torch.device) -> Tensor | None:
    """Gives the numbers that a type's codes stand for, followed by its scales or its signs, as its encoding says."""
    quants = gguf_library().quants
    if kind.endswith("FP4"):
        scales = quants.NVFP4.ue4m3_to_fp32 if kind == "NVFP4" else quants.MXFP4.e8m0_to_fp32_half
        both = np.append(quants.MXFP4.kvalues, scales(np.arange(256, dtype=np.uint8)))
        return torch.from_numpy(both).float().to(device)
    if not kind.startswith("IQ"):
        return None
    known = getattr(quants, "IQ4_NL" if kind == "IQ4_XS" else kind)
    known.init_grid()
    signs = [1 - 2 * (byte >> bit & 1) for byte in quants.IQ2_XXS.ksigns for bit in range(8)]
    values = known.kvalues if known.grid is None else [*known.grid.flatten().tolist(), *signs]
    return torch.tensor(values, device="cpu").to(device, torch.int8)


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
        table = _table(self.kind, self.codes.device)
        return Packing(self.kind, self.codes.stride(0), table=table) if has_dense_rows(self.codes) else None

    def torch_widened(self) -> Tensor:
        """A type that has no encoding is dequantised on the host, by gguf."""
        if self.kind in ENCODED:
            blocks = self.codes.reshape(-1, block_of(self.kind)[1])
            return dequantised(blocks, self.kind, _table(self.kind, blocks.device)).view(self.stored_shape)
        gguf = gguf_library()
        numbers = gguf.dequantize(self.codes.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[self.kind])
        return torch.from_numpy(numbers).to(self.codes.device)
