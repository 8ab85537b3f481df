"""The host's memory and cores, inside any container's limits."""

import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from shardwise.machine.allocator import release_memory
from shardwise.sizes import KIB

_CGROUPS = Path("/sys/fs/cgroup")

_OWN_CGROUP = Path("/proc/self/cgroup")
_OWN_STATUS = Path("/proc/self/status")


def _control_groups() -> Iterator[Path]:
    """Yields each folder whose limits may bind this process, in either version of cgroups."""
    if not _OWN_CGROUP.exists():
        return
    for line in _OWN_CGROUP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Returns the numbers in these files; none if one is absent or says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for file in files for word in file.read_text().split()]
    return []


def free_host_memory() -> int:
    """Returns free memory inside any container limit. Page cache counts as free, as the kernel reclaims it."""
    free = psutil.virtual_memory().available
    for group in _control_groups():
        new = _numbers(group / "memory.max", group / "memory.current")
        old = _numbers(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes")
        if new or old:
            limit, used = new or old
            lines = (group / "memory.stat").read_text().splitlines() if (group / "memory.stat").exists() else ()
            stat = dict(line.split() for line in lines)  # gVisor has none
            prefix = "" if new else "total_"
            page_cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            free = min(free, limit - used + page_cache)
    return max(free, 0)


def usable_threads() -> int:
    """Allows no more of torch's threads than a container's quota pays for, unless the user chose their number."""
    threads = torch.get_num_threads()
    return threads if "OMP_NUM_THREADS" in os.environ else min([threads, *_core_quotas()])


@cache
def _core_quotas() -> list[int]:
    quotas = (
        _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        for group in _control_groups()
    )
    return [math.ceil(quota[0] / quota[1]) for quota in quotas if quota and quota[0] > 0]


def resident_memory() -> int:
    release_memory()
    return psutil.Process().memory_info().rss


def peak_resident_memory() -> int:
    """getrusage includes what the parent held before exec, so it serves only where the kernel has no VmHWM."""
    if _OWN_STATUS.exists() and (found := re.search(r"VmHWM:\s*(\d+)", _OWN_STATUS.read_text())):
        return int(found[1]) * KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)
