"""The weight files of a model in the Hugging Face format, in a folder or on the hub."""

import json
import pickle
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from shardwise import hf_internals
from shardwise.errors import ShardwiseError, first_line
from shardwise.files.safetensors_file import read_safetensors, write_safetensors
from shardwise.files.torch_file import read_torch_file
from shardwise.weights.sources import TensorSource

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
_SHARD_BYTES = 5 * 10**9
_DAMAGE = (
    *(SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile, struct.error),
    *(EOFError, LookupError, OSError, ValueError),
)


@dataclass(frozen=True)
class ModelFolder:
    name: str
    """A path, or a name on the hub."""
    revision: str | None = None

    def find(self, filename: str) -> Path | None:
        """A file of this model, downloaded if need be."""
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, filename)).is_file() else None
        if Path(self.name).exists():
            refuse_gguf(self.name)
            raise ShardwiseError(f"{self.name} is a file. Give the folder that holds the model's config.json.")
        try:
            found = hf_internals.hub_file(self.name, filename, self.revision)
        except (OSError, ValueError) as error:
            raise ShardwiseError(
                f"{self.name} is not a folder, and the hub did not supply it: {first_line(error)}.\n"
                "Check the name and --revision. For a private or gated model, run: hf auth login"
            ) from error
        return Path(found) if found else None

    def tensors(self) -> dict[str, TensorSource]:
        for filename in _WEIGHT_FILES:
            if whole := self.find(filename):
                return read_weight_file(whole)
            if index := self.find(filename + _INDEX):
                return self._sharded(index)
        refuse_gguf(self.name)
        raise ShardwiseError(
            f"{self.name} has no weights: there is no {' or '.join(_WEIGHT_FILES)}, whole or sharded.\n"
            "Use a checkpoint that transformers saved. GGUF, ONNX, TensorFlow and Flax files cannot be read."
        )

    def _sharded(self, index: Path) -> dict[str, TensorSource]:
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except _DAMAGE as error:
            raise _damaged(index, error) from error
        tensors = {}
        for shard in shards:
            path = self.find(shard)
            if path is None:
                raise ShardwiseError(f"{self.name} lacks {shard}, which {index.name} lists. Fetch that file.")
            tensors.update(read_weight_file(path))
        return tensors


def refuse_gguf(name: str) -> None:
    """For a model that turned out to lack a file that it needs."""
    if name.lower().endswith("gguf") or any(Path(name).glob("*.gguf")):
        raise ShardwiseError(
            f"{name} is in llama.cpp's GGUF format, which cannot be read.\n"
            "Use the checkpoint that it was made from, with --load-in-4bit."
        )


def read_weight_file(path: Path) -> dict[str, TensorSource]:
    try:
        with path.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise ShardwiseError(f"{path} is a Git LFS pointer, not weights. Fetch them with: git lfs pull")
        return read_torch_file(path) if path.suffix == ".bin" else read_safetensors(path)
    except _DAMAGE as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> ShardwiseError:
    return ShardwiseError(f"{path} is truncated or damaged ({first_line(error)}).\nDownload or copy it again.")


def write_weights(folder: Path, tensors: Mapping[str, TensorSource]) -> None:
    """Write `model.safetensors`, or shards and their index, as transformers does."""
    shards: list[dict[str, TensorSource]] = [{}]
    used = total = 0
    for key, source in tensors.items():
        size = source.nbytes
        if used and used + size > _SHARD_BYTES:
            shards.append({})
            used = 0
        shards[-1][key] = source
        used, total = used + size, total + size
    if len(shards) == 1:
        write_safetensors(folder / _WEIGHT_FILES[0], shards[0])
        return
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / filename, shard)
        weight_map.update(dict.fromkeys(shard, filename))
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / (_WEIGHT_FILES[0] + _INDEX)).write_text(json.dumps(index, indent=2))
