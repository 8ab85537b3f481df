"""Recognises a weight file whose download stopped after its full size was reserved, so that zeros are left.

They are at its end, or inside it if it came in several parts at once.
A good file may have zeros too, so what counts is where they begin and which tensors they cover.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.weights.sources import FileTensor, TensorSource

_FIRST_READ, _LONGEST_READ = 1 << 12, 1 << 20
_TELLING_NUMBERS = 16
# Where to look, as shares of a file's size. Uneven steps cannot fall in time with a download's equal parts.
_PLACES = sorted((1 - (step * math.sqrt(2)) % 1 for step in range(32)), reverse=True)
# Biases, zero points and an optimizer's state, which has a slash in its keys, may have zeros anywhere.
_ANY_ZEROS = re.compile(r"bias|zero|g_idx|/")
_MATRIX = re.compile(r"(weight|_proj|lora_embedding)[^.]*$|\.scales$")
# These start as zeros in new adapters, in routers, and in blocks that were added to a trained model.
_MAY_START_AS_ZERO = re.compile(
    r"lora_B|lora_embedding_A|router|\.gate\.|gate_inp|coefs|(o|out|c|down)_proj|\.(wo|w2|fc2|dense)\.|_down|attn_output"
)
_NEVER_PADDED = re.compile(r"\b([qkvo]_proj|qkv_proj|down_proj|attn_([qkv]|qkv|output)|ffn_down)\.weight|lora_A")


def refuse_zero_fill(tensors: Mapping[str, TensorSource], label: object) -> None:
    """`tensors` are those of one file. Of a good file, only a few kilobytes at each place and any padding are read."""
    stored = [(key, each) for key, each in tensors.items() if isinstance(each, FileTensor) and each.nbytes]
    stored.sort(key=lambda item: -item[1].offset)
    size = reached = max((each.offset + each.nbytes for _, each in stored), default=0)
    for place in (int(size * share) for share in _PLACES):
        if place > reached:  # it lies in zeros that were followed back already
            continue
        for key, tensor in (item for item in stored if item[1].offset < place):
            stop = min(place - tensor.offset, tensor.nbytes) // tensor.dtype.itemsize
            end = _end_of_numbers(tensor, stop)
            reached = tensor.offset + end * tensor.dtype.itemsize
            if end < stop and _is_cut(key, tensor, end, None if place == size else place - reached):
                raise ShardwiseError(
                    f"{label} is truncated or damaged: it has zeros where {key} should be, as when a download "
                    "is interrupted.\nFinish the download, or download or copy the file again."
                )
            if end:
                break


def _is_cut(key: str, tensor: FileTensor, end: int, gap: int | None) -> bool:
    """Whether it is a sign of damage that zeros begin after the first `end` of this tensor's numbers.

    They go on for at least `gap` bytes, or to the end of the file if that is None. Pruning can leave whole rows and
    matrices of zeros inside a file, so there only a long gap that begins in the middle of a row counts.
    """
    is_matrix = len(tensor.shape) > 1 and bool(_MATRIX.search(key))
    if _ANY_ZEROS.search(key) or not (tensor.shape and (is_matrix or "norm" in key)):
        return False
    if not end:
        return gap is None and is_matrix and not _MAY_START_AS_ZERO.search(key)
    width = tensor.shape[-1]
    if gap is not None and gap < max(_FIRST_READ, 2 * width * tensor.dtype.itemsize):
        return False
    if (rest_of_row := -end % width) >= _TELLING_NUMBERS:
        # Padding and pruning leave zeros in the same columns of the row above, and an interruption does not.
        start = end - width if end > width else max(end - rest_of_row, 0)
        if _are_not_zero(tensor, start, min(start + rest_of_row, end)).mean() > 0.75:
            return True
    return gap is None and math.prod(tensor.shape) - end >= 2 * width and bool(_NEVER_PADDED.search(key))


def _end_of_numbers(tensor: FileTensor, stop: int) -> int:
    """The flat index after the last number before `stop` that is not zero."""
    count = _FIRST_READ
    while stop:
        start = max(stop - count, 0)
        if (found := _are_not_zero(tensor, start, stop)).any():
            return stop - int(found[::-1].argmax())
        stop, count = start, min(4 * count, _LONGEST_READ)
    return 0


def _are_not_zero(tensor: FileTensor, start: int, stop: int) -> np.ndarray:
    size = tensor.dtype.itemsize
    numbers = np.zeros(stop - start, f"u{size}")
    tensor.file.read_into(numbers.data, tensor.offset + start * size)
    return numbers.astype(bool)
