"""Reads and writes safetensors files a tile at a time, which the library's own functions cannot do.

Where several processes save a checkpoint, each one's file holds the next rows of each tensor. Its metadata has its own
name as `part`, and as `save` a mark that all the files of that checkpoint share.
"""

import errno
import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from shardwise.errors import ShardwiseError, first_line
from shardwise.progress import tracked
from shardwise.weights.experts import Concatenated
from shardwise.weights.open_file import OpenFile, check_mapped_files
from shardwise.weights.sources import FileTensor, TensorSource

_HEADER_SIZE = struct.Struct("<Q")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
WEIGHTS, STATE = "weights", "optimizer"


def read_safetensors(path: Path) -> dict[str, TensorSource]:
    file = OpenFile(path)  # first, so that a write after the header is read is noticed
    with safe_open(path, framework="numpy"), path.open("rb") as stream:  # the library checks the header
        (size,) = _HEADER_SIZE.unpack(stream.read(_HEADER_SIZE.size))
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    start = _HEADER_SIZE.size + size
    tensors: dict[str, TensorSource] = {}
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ShardwiseError(
                f"{path} stores {key} as {entry['dtype']}, a quantised type that is not supported.\n"
                "Use the model's float32, float16 or bfloat16 checkpoint."
            )
        tensors[key] = FileTensor(file, start + entry["data_offsets"][0], entry["shape"], _DTYPES[entry["dtype"]])
    return tensors


@contextmanager
def reading(path: Path | str, *kinds: type[Exception]) -> Iterator[None]:
    """Refuses a weight file on an error of these kinds. It is called damaged only if the system let us read it."""
    try:
        yield
    except kinds as error:
        problem, remedy = f"is truncated or damaged ({first_line(error)})", "Download or copy it again."
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EMFILE, errno.ENFILE):
            problem = f"cannot be opened: {error.strerror}"
            remedy = "Check its permissions." if error.errno == errno.EACCES else "Raise the limit with ulimit -n."
        raise ShardwiseError(f"{path} {problem}.\n{remedy}") from error


def write_safetensors(path: Path, tensors: Mapping[str, TensorSource], **metadata: str) -> None:
    """In the order given, except that those whose size would leave the next one misaligned come last."""
    tensors = dict(sorted(tensors.items(), key=lambda item: -math.gcd(item[1].nbytes, 8)))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, source in tensors.items():
        start, end = end, end + source.nbytes
        header[key] = {"dtype": _DTYPE_NAMES[source.dtype], "shape": source.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + _HEADER_SIZE.size) % 64)  # so that the numbers are aligned when mapped
    with path.open("wb") as stream:
        stream.write(_HEADER_SIZE.pack(len(text)) + text)
        for source in tracked(f"Writing {path.name}", tensors.values()):
            for _, tile in source.tiles():
                stream.write(tile.to("cpu", source.dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
    check_mapped_files()


def part_name(kind: str, rank: int, count: int) -> str:
    """Loaders of weights pass over such a name."""
    return f"{kind}-{rank + 1:05}-of-{count:05}.rows"


def read_parts(folder: Path, kind: str) -> dict[str, TensorSource]:
    """Empty if the folder has none."""
    found = next(folder.glob(f"{kind}-*-of-{'[0-9]' * 5}.rows"), None)
    count, parts = int(found.stem[-5:]) if found else 0, defaultdict[str, list[TensorSource]](list)
    saves = set[str | None]()
    for path in (folder / part_name(kind, rank, count) for rank in range(count)):
        if not path.is_file():
            raise ShardwiseError(f"{folder} lacks {path.name}. Restore that file, or use another checkpoint.")
        with reading(path, SafetensorError, OSError), safe_open(path, framework="numpy") as file:
            metadata, tensors = file.metadata() or {}, read_safetensors(path)
        saves.add(metadata.get("save"))
        if metadata.get("part") != path.name or len(saves) > 1:
            raise ShardwiseError(
                f"{path} was saved under another name, or in another checkpoint than the parts before it.\n"
                "Copy all the parts of one checkpoint again."
            )
        for name, source in tensors.items():
            parts[name].append(source)
    return {name: Concatenated(each) if each[1:] else each[0] for name, each in parts.items()}
