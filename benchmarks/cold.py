"""Keeps weights out of the page cache, as a model that is larger than memory would be, and measures the disk."""

import os
import sys
import time
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path

_RATE_BYTES, _CHUNK = 1 << 30, 8 << 20


@cache
def _own_files(model):
    from huggingface_hub import snapshot_download

    home = model if Path(model).is_dir() else snapshot_download(model, allow_patterns="model*.safetensors")
    return sorted(Path(home).glob("*.safetensors"))


def weight_files(model, *folders):
    """The safetensors files of a folder or hub name, and whatever the other folders hold now."""
    others = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [*_own_files(model), *others]


def open_files():
    """This process's files that have no name, such as the working file of offloading."""
    return [path for path in Path("/proc/self/fd").iterdir() if path.is_file() and not path.stat().st_nlink]


def drop(paths):
    """Pages that a process has mapped at this moment stay."""
    for path in paths:
        with Path(path).open("rb") as file:
            os.fdatasync(file.fileno())  # dirty pages cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read():
    """By all of this process's threads, from the disk and not from the page cache."""
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def disk_rate(paths):
    """Bytes a second, for reading up to 1 GiB of the largest file in order."""
    path, chunk, size = max(paths, key=lambda path: Path(path).stat().st_size), bytearray(_CHUNK), 0
    drop([path])
    with Path(path).open("rb", buffering=0) as file:
        started = time.perf_counter()
        while size < _RATE_BYTES and (count := file.readinto(chunk)):
            size += count
        seconds = time.perf_counter() - started
    drop([path])
    return size / seconds


def _then(function, action, when=lambda *_: True):
    @wraps(function)
    def both(*args, **kwargs):
        result = function(*args, **kwargs)
        if when(*args):
            action()
        return result

    return both


def after_every_pass(action, *, ours):
    """From now on this process calls `action()` after each forward and backward pass, ours or transformers'."""
    import torch
    from transformers import GenerationMixin, PreTrainedModel

    torch.autograd.backward = _then(torch.autograd.backward, action)
    if not ours:
        PreTrainedModel.__call__ = _then(
            PreTrainedModel.__call__, action, lambda model, *_: isinstance(model, GenerationMixin)
        )
        return
    # A replayed step calls no module, but every pass ends by checking the files that it mapped.
    import shardwise.runtime.runner  # noqa: F401

    modules = [module for name, module in sys.modules.items() if name.startswith("shardwise.runtime.")]
    checking = [module for module in modules if hasattr(module, "check_mapped_files")]
    assert checking, "shardwise's passes end in another way now"
    for module in checking:
        module.check_mapped_files = _then(module.check_mapped_files, action)


def _contender(prepare, files, ours):
    work = prepare()
    after_every_pass(partial(drop_now, files), ours=ours)
    return work


def drop_now(files):
    drop(files())


def kept_cold(race, files, measured=None):
    """The same race, with the paths that `files()` gives dropped before each turn and after every pass.

    Contenders whose names begin with "shardwise" are ours. The report adds the disk's rate and the bytes read.
    The rate is that of the `measured` files, if those are others.
    """
    contenders = {
        name: partial(_contender, prepare, files, name.startswith("shardwise"))
        for name, prepare in race.contenders.items()
    }
    cold = {"before_each": partial(drop_now, files), "cold_files": measured or files}
    return replace(race, title=f"{race.title}, cold", contenders=contenders, **cold)
