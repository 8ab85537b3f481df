"""Tensors that several processes saved. Each file is safetensors, and holds the next rows of each tensor."""

from collections import defaultdict
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.files.safetensors_file import read_safetensors
from shardwise.weights.experts import Concatenated
from shardwise.weights.sources import TensorSource

WEIGHTS, STATE = "weights", "optimizer"


def part_name(kind: str, rank: int, count: int) -> str:
    """Loaders of weights pass over such a name."""
    return f"{kind}-{rank + 1:05}-of-{count:05}.rows"


def read_parts(folder: Path, kind: str) -> dict[str, TensorSource]:
    """Empty if the folder has none."""
    found = next(folder.glob(f"{kind}-*-of-{'[0-9]' * 5}.rows"), None)
    count, parts = int(found.stem[-5:]) if found else 0, defaultdict[str, list[TensorSource]](list)
    for path in (folder / part_name(kind, rank, count) for rank in range(count)):
        if not path.is_file():
            raise ShardwiseError(f"{folder} lacks {path.name}. Restore that file, or use another checkpoint.")
        for name, source in read_safetensors(path).items():
            parts[name].append(source)
    return {name: Concatenated(each) if each[1:] else each[0] for name, each in parts.items()}
