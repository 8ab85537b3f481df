"""Reads the metadata and the table of tensors at the start of a GGUF file.

gguf's own reader makes several arrays for each token, which takes seconds and hundreds of MiB for a large
vocabulary, and it cannot read a file that is still on the hub.
"""

import math
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch

from shardwise.errors import ShardwiseError
from shardwise.formats.folder import refuse_lfs_pointer
from shardwise.formats.gguf.matrix import block_of, gguf_library
from shardwise.formats.gguf.source import FLOAT_TYPES, GgufTensor
from shardwise.formats.safetensors_file import unreadable
from shardwise.weights.open_file import OpenFile
from shardwise.weights.sources import Declared, FileTensor

# struct's code for each of gguf's value types that is a number.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class Contents:
    name: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


def read_header(stream: IO[bytes], name: str, file: OpenFile | None = None) -> Contents:
    """Every tensor is checked to lie inside the file. They have numbers if they can be read from that `file`."""
    size = stream.seek(0, os.SEEK_END)
    _check_format(stream, name)
    reader = _Reader(stream, longest=min(size, 1 << 26))
    try:
        tensor_count, key_count = reader.length(), reader.length()
        metadata = {reader.text(): reader.value(reader.number("I")) for _ in range(key_count)}
        table = [reader.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", gguf_library().GGUF_DEFAULT_ALIGNMENT)
        start = stream.tell() + -stream.tell() % alignment
        tensors, end = {}, start
        for key, shape, code, offset in sorted(table, key=lambda entry: entry[3]):
            if key in tensors or start + offset < end:
                raise ValueError(f"{key} overlaps an earlier tensor, or has its name")
            tensors[key] = _tensor(f"{name} stores {key}", shape, code, file, start + offset)
            end = start + offset + tensors[key].stored.nbytes
        if tensors and end > size:
            raise ValueError(f"it has {size:,} bytes, and its tensors need {end:,}")
    except (ValueError, TypeError, ArithmeticError, struct.error) as error:
        raise unreadable(name, error) from error
    return Contents(name, metadata, tensors)


def _check_format(stream: IO[bytes], name: str) -> None:
    stream.seek(0)
    refuse_lfs_pointer(stream, name)
    stream.seek(0)
    magic, version = stream.read(4), stream.read(4)
    if magic != b"GGUF" or len(version) < 4:
        raise ShardwiseError(
            f"{name} is truncated or damaged, or is not a GGUF file.\n"
            "Download it again. For a model in another format, give the folder that holds its config.json."
        )
    if (number := int.from_bytes(version, "little")) not in (2, 3):
        found = "is big-endian" if number >> 24 else f"has GGUF version {number}"
        raise ShardwiseError(
            f"{name} {found}, and only little-endian files of versions 2 and 3 can be read.\n"
            "Upgrade shardwise if the file is newer. Otherwise download another conversion of the model."
        )


def _tensor(subject: str, shape: tuple[int, ...], code: int, file: OpenFile | None, offset: int) -> GgufTensor:
    """`shape` is in torch's order, and `subject` begins the sentence that refuses its type."""
    known = next((each.name for each in gguf_library().GGMLQuantizationType if each == code), None)
    if not (known in FLOAT_TYPES or (known and len(shape) > 1 and hasattr(gguf_library().quants, known))):
        raise ShardwiseError(
            f"{subject} as {known or f'GGUF type {code}'}, which the gguf library cannot dequantise.\n"
            "Upgrade that library, or use another quantisation of the model, such as Q4_K_M."
        )
    (numbers, size), dtype = block_of(known), FLOAT_TYPES.get(known, torch.uint8)
    if not all(shape) or shape[-1] % numbers:
        raise ValueError(f"{subject} as {list(shape)}, which is not whole {known} blocks")
    width = shape[-1] // numbers * size // dtype.itemsize
    rows = (math.prod(shape[:-1]), width) if len(shape) > 1 else shape
    return GgufTensor(shape, FileTensor(file, offset, rows, dtype) if file else Declared(rows, dtype), known)


@dataclass(frozen=True)
class _Reader:
    stream: IO[bytes]
    longest: int
    """Each length is compared with this before it is used, so a damaged one allocates nothing."""

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        size = count * struct.calcsize(f"<{code}")
        if len(found := self.stream.read(size)) < size:
            raise ValueError("it ends inside its header")
        return struct.unpack(f"<{count}{code}", found)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def length(self) -> int:
        if (length := int(self.number("Q"))) > self.longest:
            raise ValueError(f"its header has a length of {length:,}")
        return length

    def text(self) -> str:
        return self.stream.read(self.length()).decode(errors="replace")

    def value(self, kind: int) -> Any:
        return self._values(self.number("I"), self.length()) if kind == _ARRAY else self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind not in (_STRING, *_NUMBERS):
            raise ValueError(f"its header has a value of type {kind}")
        return [self.text() for _ in range(count)] if kind == _STRING else list(self.numbers(_NUMBERS[kind], count))

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Returns its name, its shape, the code of its type, and its offset after the header."""
        key, dimensions = self.text(), self.number("I")
        if not 1 <= dimensions <= _MOST_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        return key, self.numbers("Q", dimensions)[::-1], self.number("I"), self.number("Q")
