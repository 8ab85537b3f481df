"""The weight files of a model in the Hugging Face format, in a folder or on the hub."""

import json
import logging
import os
import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError

from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.hub import Repository
from shardwise.formats.safetensors_file import WEIGHTS, read_parts, read_safetensors, unreadable, write_safetensors
from shardwise.formats.torch_file import read_torch_file
from shardwise.formats.zero_fill import refuse_zero_fill
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)

_WHOLE, _INDEX = ("model.safetensors", "pytorch_model.bin"), ".index.json"
WEIGHT_FILES = tuple(filename + ending for filename in _WHOLE for ending in ("", _INDEX))
"""The files that may hold or list a model's weights, in transformers' order of preference."""
_SHARDS, _SHARD_BYTES = "model{suffix}.safetensors", 5 * 10**9
_DAMAGE = (
    *(SafetensorError, pickle.UnpicklingError, zipfile.BadZipFile, struct.error),
    *(EOFError, LookupError, OSError, ValueError),
)


@dataclass(frozen=True)
class ModelFolder:
    name: str
    """A path, or a name on the hub."""
    revision: str | None = None
    download_weights: bool = field(default=True, compare=False)
    """If not, a hub model's weights are taken only from the cache."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", os.path.expanduser(self.name))  # noqa: PTH111 (a hub name is not a path)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @cached_property
    def hub(self) -> Repository:
        """Where the files are, unless this is a local folder."""
        if Path(self.name).exists():
            raise ShardwiseError(
                f"{self.name} is a file. Give the folder that holds the model's config.json, or a GGUF file."
            )
        return Repository(self.name, self.revision)

    @property
    def commit(self) -> str | None:
        """The hub's commit that all of this model's files are read from. A local folder has none."""
        return None if self.is_local else self.hub.commit

    @property
    def on_disk(self) -> Path:
        """For a hub model, this holds whichever files have been downloaded."""
        return Path(self.name) if self.is_local else self.hub.snapshot

    def find(self, filename: str) -> Path | None:
        """A file of this model, downloaded if need be."""
        return self.cached(filename) if self.is_local else self.hub.file(filename)

    def cached(self, filename: str) -> Path | None:
        """A file of this model, if it needs no download."""
        return path if (path := self.on_disk / filename).is_file() else None

    def files(self) -> list[str]:
        """Lists the files, down to one folder deep on disk. If the hub gives no list, its cache is listed."""
        if not self.is_local and self.hub.listing is not None:
            return self.hub.listing
        found = [*self.on_disk.glob("*"), *self.on_disk.glob("*/*")]
        return [path.relative_to(self.on_disk).as_posix() for path in found if path.is_file()]

    @property
    def is_listed(self) -> bool:
        """Whether `files` are all that there are."""
        return self.is_local or self.hub.listing is not None

    def download(self, patterns: Sequence[str]) -> list[str]:
        """Fetches a hub model's files that match these globs. It returns those that it could not, being offline."""
        if self.is_local:
            return []
        wanted = [name for name in self.files() if any(PurePosixPath("/", name).match(f"/{p}") for p in patterns)]
        self.hub.download(wanted)
        return [name for name in wanted if not self.cached(name) and (self.hub.is_offline() or not self.find(name))]

    def matching(self, patterns: Sequence[str]) -> dict[str, Path]:
        """The files that match these globs, downloaded if need be."""
        if missing := self.download(patterns):
            logger.warning("The hub cannot be reached, so the saved model will lack %s.", some_of(missing))
        paths = sorted(path for pattern in patterns for path in self.on_disk.glob(pattern) if path.is_file())
        return {path.relative_to(self.on_disk).as_posix(): path for path in paths}

    def lacks(self, filename: str, refusal: str) -> ShardwiseError:
        """The error for a file that `find` did not give. The model is not blamed if the hub cannot be reached."""
        is_offline = not self.is_local and self.hub.is_offline()
        return self.hub.unreachable(filename) if is_offline else ShardwiseError(f"{self.name} {refusal}")

    def weights_at_hand(self, named: str | None = None) -> bool:
        """Whether `tensors` can be called, which it cannot if that would need a download that is not allowed."""
        if self.is_local or self.download_weights:
            return True
        first = next(filter(None, map(self.cached, [named] if named else WEIGHT_FILES)), None)
        return first is not None and (not first.name.endswith(_INDEX) or all(map(self.cached, _shards_in(first))))

    def tensors(self, named: str | None = None) -> dict[str, TensorSource]:
        """`named` is the weight file or index that the config names, if it does."""
        candidates = [named] if named else WEIGHT_FILES
        if not (self.is_local or self.cached(candidates[0])) and self.hub.is_offline():
            candidates = list(filter(self.cached, candidates))  # the hub may list a format that was never fetched
        for filename in candidates:
            if path := self.weight_files([filename])[filename]:
                return self._sharded(path) if filename.endswith(_INDEX) else read_weight_file(path)
        if self.is_local and (parts := read_parts(self.on_disk, WEIGHTS)):
            return parts
        if named:
            raise self.lacks(named, f"lacks {named}, which its config.json names. Fetch that file.")
        remedy = "Use a checkpoint that transformers saved, or a GGUF file. ONNX, TensorFlow and Flax cannot be read."
        raise self.lacks(_WHOLE[0], f"has no weights: there is no {' or '.join(_WHOLE)}, whole or sharded.\n{remedy}")

    def weight_files(self, filenames: Sequence[str]) -> dict[str, Path | None]:
        """Finds large files, and downloads them side by side if that is allowed."""
        if self.is_local or not self.download_weights:
            return {name: self.cached(name) for name in filenames}
        self.hub.download(filenames)
        return {name: self.find(name) for name in filenames}

    def _sharded(self, index: Path) -> dict[str, TensorSource]:
        tensors = {}
        for shard, path in self.weight_files(_shards_in(index)).items():
            if path is None:
                raise self.lacks(shard, f"lacks {shard}, which {index.name} lists. Fetch that file.")
            tensors.update(read_weight_file(path))
        return tensors


def _shards_in(index: Path) -> list[str]:
    try:
        return sorted({os.fspath(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (*_DAMAGE, AttributeError, TypeError) as error:
        raise unreadable(index, error) from error


def holds_weights(files: Iterable[str]) -> bool:
    """Whether these files include a model's or an adapter's weights in the Hugging Face format."""
    return any(name in (*WEIGHT_FILES, "adapter_config.json") or name.endswith(".safetensors") for name in files)


def refuse_lfs_pointer(stream: IO[bytes], name: object) -> None:
    if stream.read(23) == b"version https://git-lfs":
        raise ShardwiseError(f"{name} is a Git LFS pointer, not weights. Fetch them with: git lfs pull")


def read_weight_file(path: Path) -> dict[str, TensorSource]:
    try:
        with path.open("rb") as stream:
            refuse_lfs_pointer(stream, path)
        tensors = read_torch_file(path) if path.suffix == ".bin" else read_safetensors(path)
        refuse_zero_fill(tensors, path)
    except _DAMAGE as error:
        raise unreadable(path, error) from error
    return tensors


def write_weights(folder: Path, tensors: Mapping[str, TensorSource]) -> None:
    """Writes `model.safetensors`, or shards and their index, as transformers does."""
    split = split_state_dict_into_shards_factory(
        dict(tensors), get_storage_size=lambda each: each.nbytes, filename_pattern=_SHARDS, max_shard_size=_SHARD_BYTES
    )
    for filename, keys in split.filename_to_tensors.items():
        write_safetensors(folder / filename, {key: tensors[key] for key in keys})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / (_WHOLE[0] + _INDEX)).write_text(json.dumps(index, indent=2))
