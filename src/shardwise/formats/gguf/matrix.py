"""What the gguf library knows of the quantised blocks of a matrix: their sizes, and their tables."""

from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from shardwise.errors import import_extra


def gguf_library() -> ModuleType:
    return import_extra("gguf", "gguf")


@cache
def block_of(kind: str) -> tuple[int, int]:
    """How many numbers and bytes a block of this type has."""
    gguf = gguf_library()
    numbers, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return numbers, size


@cache
def table_of(kind: str, device: torch.device) -> Tensor | None:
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
