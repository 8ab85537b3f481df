"""The metadata and tensors of a GGUF model, which may be split over several files."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.gguf.header import Header, TensorEntry, read_header
from shardwise.formats.gguf.location import GgufModel
from shardwise.formats.gguf.source import FLOAT_TYPES, GgufTensor, can_dequantise
from shardwise.formats.zero_fill import refuse_zero_fill
from shardwise.weights.open_file import OpenFile
from shardwise.weights.sources import Declared, FileTensor, TensorSource

_NOT_MODELS = {
    "adapter": "a LoRA adapter in GGUF. Use the PEFT adapter that it was converted from",
    "mmproj": "a projector for images or audio (mmproj). Give the language model's GGUF file, which came with it",
    "imatrix": "an importance matrix for llama-quantize. Give the model's GGUF file",
}


@dataclass(frozen=True)
class Contents:
    name: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


def read_metadata(model: GgufModel) -> Mapping[str, Any]:
    """Nothing is downloaded but the header."""
    return next(_read_parts(model))[0].metadata


def read_contents(model: GgufModel) -> Contents:
    """Nothing is downloaded but the headers, so the tensors have numbers only if the model is at hand."""
    parts = model.parts()
    metadata: Mapping[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    for number, (part, (header, file)) in enumerate(zip(parts, _read_parts(model), strict=True)):
        metadata = metadata or header.metadata
        _check_kind(model.name, metadata)
        found = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if found != (number, len(parts)):
            raise ShardwiseError(
                f"{part} of {model.holder.name} is part {found[0] + 1} of {found[1]} of a split model.\n"
                f"Keep all parts in one folder, under their own names, which end as -00001-of-{found[1]:05d}.gguf does."
            )
        own = {key: _tensor(model.name, key, entry, file) for key, entry in header.tensors.items()}
        refuse_zero_fill({key: each.stored for key, each in own.items()}, model.name_of(part))
        tensors |= own
    if len(parts) > 1 and len(tensors) != metadata.get("split.tensors.count"):
        raise ShardwiseError(f"The parts of {model.name} are not of one model. Download or copy them all again.")
    return Contents(model.name, metadata, tensors)


def _check_kind(name: str, metadata: Mapping[str, Any]) -> None:
    kind = "mmproj" if metadata.get("general.architecture") == "clip" else str(metadata.get("general.type"))
    if kind in _NOT_MODELS:
        raise ShardwiseError(f"{name} is {_NOT_MODELS[kind]}.")


def _read_parts(model: GgufModel) -> Iterator[tuple[Header, OpenFile | None]]:
    if not model.is_at_hand:
        yield from ((header, None) for header in model.remote_headers)
        return
    for part in model.parts():
        if (path := model.holder.find(part)) is None:
            raise model.lacks(part)
        label = model.name_of(part)
        try:
            file = OpenFile(path)  # first, so that a write after the header is read is noticed
            with path.open("rb") as stream:
                header = read_header(stream, label)
        except OSError as error:
            raise ShardwiseError(f"{label} cannot be read: {first_line(error)}.\nCheck it, and try again.") from error
        yield header, file


def _tensor(name: str, key: str, entry: TensorEntry, file: OpenFile | None) -> GgufTensor:
    dtype = FLOAT_TYPES.get(entry.kind)
    if dtype is None and not (can_dequantise(entry.kind) and len(entry.shape) > 1):
        raise ShardwiseError(
            f"{name} stores {key} as {entry.kind}, which the gguf library cannot dequantise.\n"
            "Upgrade that library, or use another quantisation of the model, such as Q4_K_M."
        )
    width = entry.shape[-1] if dtype else entry.row_bytes
    shape = (math.prod(entry.shape[:-1]), width) if len(entry.shape) > 1 else entry.shape
    stored: TensorSource = Declared(shape, dtype or torch.uint8)
    if file is not None:
        stored = FileTensor(file, entry.offset, shape, stored.dtype)
    return GgufTensor(entry.shape, stored, entry.kind)
