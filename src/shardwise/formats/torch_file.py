"""Finds where each tensor of a `torch.save` file lies, in both the zip and the older format."""

import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
from torch import Tensor
from torch._weights_only_unpickler import Unpickler

from shardwise.weights.open_file import OpenFile
from shardwise.weights.sources import Computed, FileTensor, TensorSource, Transposed

_ZIP_ENTRY = struct.Struct("<26xHH")  # the lengths of the name and extra fields, which precede the data
_Storages = dict[str, torch.UntypedStorage]


def _unpickled(stream: IO[bytes], storages: _Storages) -> Any:
    """Runs torch's weights-only unpickler, which adds a meta storage to `storages` in place of reading each."""

    def on_meta(pid: tuple[Any, ...]) -> torch.TypedStorage:
        _, kind, key, _, count, *_ = pid
        dtype = getattr(kind, "dtype", torch.uint8)
        storage = storages.setdefault(key, torch.UntypedStorage(count * dtype.itemsize, device="meta"))
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

    unpickler = Unpickler(stream, encoding="utf-8")
    unpickler.persistent_load = on_meta  # type: ignore[method-assign]
    return unpickler.load()


def read_torch_file(path: Path) -> dict[str, TensorSource]:
    file, storages = OpenFile(path), _Storages()  # opened first, so that a write after the index is read is noticed
    with path.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        saved, offsets = (_index_zip if is_zip else _index_older)(stream, storages)
    if not isinstance(saved, Mapping) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise ValueError("it holds something other than a state dict")
    if any(offsets[key] + storage.nbytes() > path.stat().st_size for key, storage in storages.items()):
        raise ValueError("it ends before its last tensor")
    starts = {storage._cdata: offsets[key] for key, storage in storages.items()}
    found: dict[object, TensorSource] = {}  # tensors that were tied when saved become one source
    tensors = {}
    for name, tensor in saved.items():
        offset = starts[tensor.untyped_storage()._cdata] + tensor.storage_offset() * tensor.itemsize
        place = (offset, tensor.shape, tensor.stride())
        tensors[name] = found.setdefault(place, _source(file, offset, tensor))
    return tensors


def _index_zip(stream: IO[bytes], storages: _Storages) -> tuple[object, dict[str, int]]:
    with zipfile.ZipFile(stream) as archive:
        entries = {PurePosixPath(entry.filename).name: entry for entry in archive.infolist()}
        saved = _unpickled(archive.open(entries["data.pkl"]), storages)
    offsets = {}
    for key in storages:
        if entries[key].compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after torch saved it")
        stream.seek(entries[key].header_offset)
        lengths = _ZIP_ENTRY.unpack(stream.read(_ZIP_ENTRY.size))
        offsets[key] = stream.tell() + sum(lengths)
    return saved, offsets


def _index_older(stream: IO[bytes], storages: _Storages) -> tuple[object, dict[str, int]]:
    # Five pickles, then each storage behind its 8-byte length, in the order that the last pickle lists.
    _magic, _protocol, _system, saved, keys = (_unpickled(stream, storages) for _ in range(5))
    offsets, position = {}, stream.tell()
    for key in keys:
        offsets[key] = position + 8
        position = offsets[key] + storages[key].nbytes()
    return saved, offsets


def _source(file: OpenFile, offset: int, like: Tensor) -> TensorSource:
    if like.is_contiguous():
        return FileTensor(file, offset, like.shape, like.dtype)
    if like.ndim == 2 and like.T.is_contiguous():  # common in checkpoints converted from TensorFlow
        return Transposed(FileTensor(file, offset, like.T.shape, like.dtype))
    count = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    span = FileTensor(file, offset, [count], like.dtype)
    return Computed(like.shape, like.dtype, lambda: span.read().as_strided(like.shape, like.stride()), span.nbytes)
