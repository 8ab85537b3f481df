"""Opens the folder of `--prefix-cache-folder` for one model."""

import json
import logging
import os
from pathlib import Path

from shardwise import __version__
from shardwise.errors import ShardwiseError
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.atomic import writing
from shardwise.machine.disks import free_disk_space
from shardwise.model.identity import digest_of, model_identity
from shardwise.options.model import LoadOptions
from shardwise.runtime.cache.folder import PATTERN, PrefixFolder
from shardwise.weights.sources import FileTensor, TensorSource

logger = logging.getLogger(__name__)


def open_prefix_folder(path: Path, model: LoadedModel, options: LoadOptions) -> PrefixFolder | None:
    """Without a budget, the folder may take half of the room that its disk has for it."""
    if not model.root.fast.prompt_chunks or model.root.structure.is_encoder_decoder:
        logger.warning("--prefix-cache-folder has no effect, because this model cannot go on from a prefix.")
        return None
    if (path := path.expanduser()).is_file():
        raise ShardwiseError(f"--prefix-cache-folder is {path}, which is a file. Name a folder.")
    with writing(path):
        path.mkdir(0o700, parents=True, exist_ok=True)
        is_open = path.stat().st_mode & 0o077
        if path.stat().st_uid != os.getuid() or (is_open and not all(each.match(PATTERN) for each in path.iterdir())):
            raise ShardwiseError(f"{path} is not private, and prefixes reveal prompts.\nName a new folder.")
        path.chmod(0o700)
        room = free_disk_space(path) + sum(each.stat().st_size for each in path.glob(PATTERN))
    # A model's identity reads only some rows of each matrix, and a change to any other must be a miss too.
    leaves = (each for source in model.spec.sources.values() for each in source.walk() if not each.inner)
    versions = sorted(set(map(_version, leaves)))
    identity = [__version__, model_identity(model.spec, None), str(model.dtype), options.kv_cache_dtype, versions]
    most = options.disk_budget()
    return PrefixFolder(path.resolve(), json.dumps(identity, sort_keys=True), room // 2 if most is None else most)


def _version(source: TensorSource) -> str:
    """Returns the size and time of a weight's file, or a hash of a weight that is in no file."""
    return str(source.file.version) if isinstance(source, FileTensor) else digest_of(source, None).hex()
