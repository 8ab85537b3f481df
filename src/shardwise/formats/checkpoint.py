"""The format of a training checkpoint: a model or adapter folder, plus the optimizer and a manifest.

Tensors are whole and under the model's own names, so a checkpoint does not depend on the layout that
wrote it. Nothing is pickled. Each process may have written its own rows of them, as `row_parts` describes.
"""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.formats.folder import read_weight_file
from shardwise.formats.safetensors_file import STATE, WEIGHTS, part_name, read_parts, write_safetensors
from shardwise.machine.atomic import sync
from shardwise.machine.group import Group
from shardwise.weights.sources import TensorSource

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
RUN_FILE = "run.json"
"""It marks the folder of a training run."""
_OPTIMIZER = "optimizer.state"  # safetensors, under a name that loaders of weights pass over
_NAME = re.compile(r"step-(\d+)")
Tensors = Mapping[str, TensorSource]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: Mapping[str, Any]
    """The step, the settings, and whatever else the loop recorded."""

    def optimizer(self) -> dict[str, TensorSource]:
        return read_parts(self.path, STATE) or read_weight_file(self.path / _OPTIMIZER)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def finish_checkpoint(folder: Path, optimizer: Tensors, state: Mapping[str, Any]) -> None:
    """Complete a folder that has its weights already."""
    write_safetensors(folder / _OPTIMIZER, optimizer)
    write_manifest(folder, state, {})


def write_parts(folder: Path, group: Group, rows: tuple[Tensors, Tensors], state: Mapping[str, Any]) -> dict[str, int]:
    """Writes and syncs this process's `rows` of the weights and of the optimizer, and returns the files' checksums."""
    checksums = {}
    for kind, tensors in zip((WEIGHTS, STATE), rows, strict=True):
        path = folder / part_name(kind, group.rank, group.size)
        write_safetensors(path, tensors, part=path.name, save=str(_state_checksum(state)))
        sync(path)
        checksums[path.name] = _checksum(path)
    return checksums


def write_manifest(folder: Path, state: Mapping[str, Any], parts: Mapping[str, int]) -> None:
    """`parts` has the checksums that `write_parts` gave."""
    names = (str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file())
    files = {name: _checksum(folder / name) for name in names if name not in parts} | dict(parts)
    manifest = {
        "format_version": FORMAT_VERSION,
        "files": files,
        "state": state,
        "state_crc32": _state_checksum(state),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def open_checkpoint(folder: Path) -> Checkpoint:
    """Checks every file against the manifest. A ValueError names the one that is missing or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ShardwiseError(
                f"{folder} has format version {version}, which is newer than this shardwise. Upgrade it."
            )
        files, state = dict(manifest["files"]), manifest["state"]
        if _state_checksum(state) != manifest["state_crc32"]:
            raise ValueError("checksum")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is missing or damaged.") from error
    for name, checksum in files.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise ValueError(f"{folder / name} is missing or damaged.")
    return Checkpoint(folder, state)


def _state_checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
