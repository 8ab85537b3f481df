"""Tensors that several processes saved. Each file is safetensors, and holds the next rows of each tensor.

Its metadata has its own name as `part`, and as `save` a mark that all the files of one checkpoint share.
"""

from collections import defaultdict
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shardwise.errors import ShardwiseError
from shardwise.formats.safetensors_file import read_safetensors, unreadable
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
    saves = set[str | None]()
    for path in (folder / part_name(kind, rank, count) for rank in range(count)):
        if not path.is_file():
            raise ShardwiseError(f"{folder} lacks {path.name}. Restore that file, or use another checkpoint.")
        try:
            with safe_open(path, framework="numpy") as file:
                metadata, tensors = file.metadata() or {}, read_safetensors(path)
        except (SafetensorError, OSError) as error:
            raise unreadable(path, error) from error
        saves.add(metadata.get("save"))
        if metadata.get("part") != path.name or len(saves) > 1:
            raise ShardwiseError(
                f"{path} was saved under another name, or in another checkpoint than the parts before it.\n"
                "Copy all the parts of one checkpoint again."
            )
        for name, source in tensors.items():
            parts[name].append(source)
    return {name: Concatenated(each) if each[1:] else each[0] for name, each in parts.items()}
