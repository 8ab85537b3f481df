"""The weight files of a model in the Hugging Face format, in a folder or on the hub."""

import io
import json
import logging
import os
import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from huggingface_hub import HfFileSystem, list_repo_files, snapshot_download
from safetensors import SafetensorError

from shardwise import hf_internals
from shardwise.errors import ShardwiseError, first_line
from shardwise.files.row_parts import WEIGHTS, read_parts
from shardwise.files.safetensors_file import read_safetensors, write_safetensors
from shardwise.files.torch_file import read_torch_file
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)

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
    download_weights: bool = True
    """If not, a hub model's weights are taken only from the cache."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", os.path.expanduser(self.name))  # noqa: PTH111 (a hub name is not a path)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @cached_property
    def commit(self) -> str | None:
        """The hub's commit that all of this model's files are read from. A local folder has none.

        The hub is asked once. If it cannot be reached, this is the commit in the cache, or None if there is none.
        """
        if Path(self.name).exists():
            return None
        try:
            found = hf_internals.hub_commit(self.name, self.revision)
        except (OSError, ValueError) as error:
            raise self._not_supplied(error) from error
        snapshot = None if found else self._snapshot()
        return snapshot.name if snapshot else found

    def find(self, filename: str) -> Path | None:
        """A file of this model, downloaded if need be."""
        if self.is_local:
            return path if (path := Path(self.name, filename)).is_file() else None
        if Path(self.name).exists():
            raise ShardwiseError(
                f"{self.name} is a file. Give the folder that holds the model's config.json, or a GGUF file."
            )
        try:
            found = hf_internals.hub_file(self.name, filename, self.commit or self.revision)
        except (OSError, ValueError) as error:
            raise self._not_supplied(error) from error
        return Path(found) if found else None

    def cached(self, filename: str) -> Path | None:
        """A hub model's file, if it has been downloaded."""
        snapshot = self._snapshot()
        return snapshot and ModelFolder(str(snapshot)).find(filename)

    def _snapshot(self) -> Path | None:
        """The folder in the hub's cache that holds whichever files of this revision have been downloaded."""
        try:
            found = snapshot_download(self.name, revision=self.revision, local_files_only=True, ignore_patterns="*")
        except (OSError, ValueError):
            return None
        return Path(found)

    def files(self) -> list[str]:
        """Their names, down to one folder deep on disk. If the hub gives no list, those that are in its cache."""
        if not self.is_local and self._listing is not None:
            return self._listing
        folder = Path(self.name) if self.is_local else self._snapshot()
        found = [*folder.glob("*"), *folder.glob("*/*")] if folder else []
        return [path.relative_to(folder or "").as_posix() for path in found if path.is_file()]

    @property
    def is_listed(self) -> bool:
        """Whether `files` are all that there are."""
        return self.is_local or self._listing is not None

    @cached_property
    def _listing(self) -> list[str] | None:
        try:
            return list_repo_files(self.name, revision=self.revision)
        except Exception:  # the HTTP client's errors have no common base with the hub's; `find` reports the cause
            return None

    def open_on_hub(self, filename: str) -> IO[bytes]:
        """Only the parts that are read are fetched."""
        try:
            stream = HfFileSystem().open(f"{self.name}/{filename}", "rb", revision=self.revision)
        except Exception as error:  # as for the listing
            raise self._not_supplied(error) from error
        return io.BufferedReader(stream, 1 << 20)

    def has_weights_at_hand(self) -> bool:
        """Whether a model or an adapter in the Hugging Face format is here or in the cache. The hub is not asked."""
        folder = Path(self.name) if self.is_local else self._snapshot()
        return folder is not None and holds_weights(path.name for path in folder.glob("*"))

    def matching(self, patterns: Sequence[str], beside: str) -> dict[str, Path]:
        """The files that match these globs, downloaded if need be, from the revision that has the file `beside`."""
        known = self.find(beside)
        if known is None:
            return {}
        if not self.is_local:
            try:
                # A snapshot's folder is named after its commit.
                snapshot_download(self.name, revision=known.parent.name, allow_patterns=[beside, *patterns])
            except OSError as error:
                logger.warning(
                    "The hub did not supply all the side files of %s, so only those in the cache are kept: %s.",
                    *(self.name, first_line(error)),
                )
        paths = sorted(path for pattern in patterns for path in known.parent.glob(pattern) if path.is_file())
        return {path.relative_to(known.parent).as_posix(): path for path in paths}

    def _not_supplied(self, error: Exception) -> ShardwiseError:
        return ShardwiseError(
            f"{self.name} is not a folder, and the hub did not supply it: {first_line(error)}.\n"
            "Check the name and --revision. For a private or gated model, run: hf auth login"
        )

    def refuse_if_offline(self, filename: str) -> None:
        """For a file that `find` did not give, before the model is blamed for lacking it."""
        if not self.is_local and hf_internals.hub_is_unreachable(self.name, filename, self.revision):
            raise ShardwiseError(
                f"{self.name} is not a folder, its {filename} is not in the cache, and the hub cannot be reached.\n"
                "Check the name, the connection and HF_HUB_OFFLINE, or give a folder that holds the model."
            )

    def hub_has_weights(self) -> bool:
        """Whether the hub has a whole model's weights under this name. Nothing is downloaded."""
        try:
            return any(hf_internals.hub_has(self.name, filename, self.revision) for filename in _candidates(None))
        except OSError as error:
            raise self._not_supplied(error) from error

    def weights_at_hand(self, named: str | None = None) -> bool:
        """Whether `tensors` can be called, which it cannot if that would need a download that is not allowed."""
        if self.is_local or self.download_weights:
            return True
        cache = self._cache()
        first = next(filter(None, map(cache.find, _candidates(named))), None)
        return first is not None and (not first.name.endswith(_INDEX) or all(map(cache.find, _shards_in(first))))

    def _cache(self) -> "ModelFolder":
        """The folder in the hub's cache that holds whichever files of this revision have been downloaded."""
        config = self.find("config.json")
        assert config is not None, "the config is read before the weights"
        return ModelFolder(str(config.parent))

    def tensors(self, named: str | None = None) -> dict[str, TensorSource]:
        """`named` is the weight file or index that the config names, if it does."""
        if not (self.is_local or self.download_weights):
            return self._cache().tensors(named)
        for filename in _candidates(named):
            if path := self.find(filename):
                return self._sharded(path) if filename.endswith(_INDEX) else read_weight_file(path)
        if self.is_local and (parts := read_parts(Path(self.name).expanduser(), WEIGHTS)):
            return parts
        self.refuse_if_offline(named or _WEIGHT_FILES[0])
        if named:
            raise ShardwiseError(f"{self.name} lacks {named}, which its config.json names. Fetch that file.")
        raise ShardwiseError(
            f"{self.name} has no weights: there is no {' or '.join(_WEIGHT_FILES)}, whole or sharded.\n"
            "Use a checkpoint that transformers saved, or a GGUF file. ONNX, TensorFlow and Flax files cannot be read."
        )

    def _sharded(self, index: Path) -> dict[str, TensorSource]:
        tensors = {}
        for shard in _shards_in(index):
            path = self.find(shard)
            if path is None:
                self.refuse_if_offline(shard)
                raise ShardwiseError(f"{self.name} lacks {shard}, which {index.name} lists. Fetch that file.")
            tensors.update(read_weight_file(path))
        return tensors


def _candidates(named: str | None) -> list[str]:
    """The files that may hold or list the weights, in transformers' order of preference."""
    return [named] if named else [filename + ending for filename in _WEIGHT_FILES for ending in ("", _INDEX)]


def _shards_in(index: Path) -> list[str]:
    try:
        return sorted({os.fspath(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (*_DAMAGE, AttributeError, TypeError) as error:
        raise _damaged(index, error) from error


def holds_weights(files: Iterable[str]) -> bool:
    """Whether these files include a model's or an adapter's weights in the Hugging Face format."""
    return any(name in (*_candidates(None), "adapter_config.json") or name.endswith(".safetensors") for name in files)


def refuse_lfs_pointer(stream: IO[bytes], name: object) -> None:
    if stream.read(23) == b"version https://git-lfs":
        raise ShardwiseError(f"{name} is a Git LFS pointer, not weights. Fetch them with: git lfs pull")


def read_weight_file(path: Path) -> dict[str, TensorSource]:
    try:
        with path.open("rb") as stream:
            refuse_lfs_pointer(stream, path)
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
