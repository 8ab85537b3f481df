"""The file systems that folders are on: their free space, and whether they are really memory."""

import os
import shutil
from pathlib import Path

import psutil

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


def nearest_existing(path: Path) -> Path:
    """Returns the path itself, or its nearest existing ancestor. A folder made at `path` is on the same disk."""
    path = path.resolve()
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 (it never raises)


def free_disk_space(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free


def same_disk(one: Path, other: Path) -> bool:
    return nearest_existing(one).stat().st_dev == nearest_existing(other).stat().st_dev


def memory_file_system(folder: Path) -> str | None:
    """Returns the kind of the folder's file system, if that keeps its files in memory."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}  # the last mount wins
    path = nearest_existing(folder)
    kind = next((kinds[each] for each in (path, *path.parents) if each in kinds), None)
    return kind if kind in _IN_MEMORY else None


def unfit_for_offloading(folder: Path) -> str | None:
    """Says why working files cannot go in this folder, if they cannot."""
    nearest = nearest_existing(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return (
            f"The working file cannot be made in {folder}, as {nearest} is not a writable folder.\n"
            "Give another --offload-folder."
        )
    if kind := memory_file_system(folder):
        return (
            f"This job offloads to {folder}, which is on {kind}. Files there are held in memory, outside the budget.\n"
            "Give a folder on a disk as --offload-folder."
        )
    return None
