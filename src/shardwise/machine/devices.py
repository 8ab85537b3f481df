"""The devices of this machine, and how much of their memory a job may use."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations

import torch

from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import GPU, TABLE, capabilities, current_device
from shardwise.machine.group import Group
from shardwise.machine.host import free_host_memory, peak_resident_memory, resident_memory
from shardwise.sizes import GIB, MIB, parse_size

HOST = "cpu"
UNLIMITED = 1 << 60
_DRIVER_RESERVE = 512 * MIB  # kernels and libraries that a GPU loads outside PyTorch's allocator


@dataclass(frozen=True)
class Hardware:
    budgets: Mapping[str, int]
    """Gives the bytes allowed on the host and on each accelerator in use."""
    runtime: int
    """This is what this process holds on the host before any weight is read."""
    held: Mapping[str, int] = field(default_factory=dict)
    """This is what else is on each device: a job's inputs, or the cache of a paused stream."""
    processes: int = 1
    """Counts the processes on this machine, which all have the same needs."""
    seat: Group = field(default_factory=Group)
    """These processes see the same accelerators, and so divide them. Slurm may show each task only its own."""
    launcher: int = 0
    """This is what the process that started them holds on the host."""
    disk: int | None = None
    """This is the most that the processes' working files may take, if the user has set a limit."""
    speeds: Mapping[str, float] = field(default_factory=dict)
    """If a model may be split, this has the operations a second of each device that it may use, the fastest first."""

    def _accelerators_of(self, rank: int) -> list[str]:
        every = [name for name in self.budgets if name != HOST]
        share = max(len(every) // self.seat.size, 1)
        return every[rank * share :][:share] or every[:1]

    @cached_property
    def compute(self) -> list[str]:
        """Returns the devices on which this process does arithmetic."""
        return self._accelerators_of(self.seat.rank) or [HOST]

    def counterparts(self, device: str) -> list[str]:
        """Returns the device that plays this one's part in each process."""
        if device == HOST or device not in self.compute:
            return [device]
        return [self._accelerators_of(rank)[self.compute.index(device)] for rank in range(self.seat.size)]


def device_name(name: str | int) -> str:
    """Returns the full name of a device: `0` and `cuda` both give `cuda:0`."""
    text = str(name).strip().lower()
    if text.isdigit():
        accelerator = torch.accelerator.current_accelerator()
        text = f"{accelerator.type if accelerator else GPU}:{text}"
    try:
        device = torch.device(text)
    except RuntimeError:
        raise ShardwiseError(f"'{name}' is not a device. Write it as cpu, cuda:0, mps or 0.") from None
    return HOST if device.type == HOST else f"{device.type}:{device.index or 0}"


def is_device_name(text: str) -> bool:
    kind, colon, index = text.partition(":")
    return kind in TABLE and (index.isdigit() or not colon)


def accelerators() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return []
    count = torch.get_device_module(accelerator).device_count()
    return [f"{accelerator.type}:{index}" for index in range(count)]


def survey(
    device: str | None,
    max_memory: Mapping[str, str | int],
    mapped: Sequence[str] | None,
    imagined: Mapping[str, int] | None = None,
    seat: Group = Group(),  # noqa: B008 (it is frozen)
) -> Hardware:
    """Returns the budgets that the options give.

    `mapped` holds the devices that a device map names, and `imagined` the accelerators of another machine.
    """
    present = list(imagined) if imagined else accelerators()
    given = {device_name(name): parse_size(size) for name, size in max_memory.items()}
    named = [name for name in given if name != HOST]
    if device is not None and device.strip().isalpha():  # a bare type: each process takes its own
        kind = device_name(device).partition(":")[0]
        chosen = [name for name in present if name.startswith(f"{kind}:")][: seat.size] or [device_name(device)]
    elif device is not None:
        chosen = [device_name(device)]
    elif mapped is not None:
        chosen = list(mapped)
    else:
        chosen = [name for name in named if given[name]] if named else present
    chosen = [name for name in chosen if name != HOST]
    for name in chosen:
        if name not in present:
            raise ShardwiseError(f"There is no device {name} here. Use one of: {', '.join([HOST, *present])}.")
    runtime = resident_memory()
    if imagined:
        whole = {name: imagined[name] for name in chosen} | {HOST: UNLIMITED}
        return Hardware({name: given.get(name, size) for name, size in whole.items()}, runtime, seat=seat)
    spare = free_host_memory() * 19 // 20
    budgets = {}
    own = Hardware(dict.fromkeys(chosen, 0), 0, seat=seat).compute
    for name in chosen:  # asking another process's GPU would put a context of ours on it
        budgets[name] = given[name] if name in given else _free_device_memory(name) if name in own else UNLIMITED
        if _shares_host_memory(name):
            if name not in given:
                budgets[name] = min(budgets[name], max(spare - GIB, spare // 2))
            spare = max(spare - budgets[name], 0)
    budgets[HOST] = given.get(HOST, runtime + spare)
    return Hardware(budgets, runtime, seat=seat)


def _free_device_memory(name: str) -> int:
    try:
        free, total = torch.accelerator.get_memory_info(name)
    except (RuntimeError, NotImplementedError):
        return UNLIMITED  # the device offers no memory query
    if _shares_host_memory(name):  # its figure for free memory counts the page cache as used, so the host's applies
        return max(total - _DRIVER_RESERVE, 0)
    return max(free + torch.accelerator.memory_reserved(name) - _DRIVER_RESERVE, 0)


def _property(name: str, wanted: str) -> object:
    properties = getattr(torch.get_device_module(torch.device(name)), "get_device_properties", None)
    return getattr(properties(name), wanted, None) if properties else None


def _shares_host_memory(name: str) -> bool:
    return capabilities(name).shares_host_memory or bool(_property(name, "is_integrated"))


def model_of(name: str) -> object:
    return _property(name, "name") or name


def identity_of(name: str) -> tuple[object, ...]:
    """Identifies an accelerator across processes. Its name cannot, as Slurm may show each task its own as index 0."""
    visible = sorted(item for item in os.environ.items() if item[0].endswith("_VISIBLE_DEVICES"))
    return os.uname().nodename, name, str(_property(name, "uuid")), *visible


def supports_bfloat16(name: str) -> bool:
    if not capabilities(name).bfloat16:
        return False
    with current_device(name):
        return bool(torch.get_device_module(torch.device(name)).is_bf16_supported(including_emulation=False))


def check_links(devices: Sequence[str]) -> None:
    """Sends a pattern over each link. Some boards deliver zeros from one GPU to another, silently."""
    pattern = torch.arange(1, 257, dtype=torch.float32)
    for sender, receiver in permutations(devices, 2):
        if not torch.equal(pattern.to(sender).to(receiver).cpu(), pattern):
            raise ShardwiseError(
                f"A test copy from {sender} to {receiver} arrived damaged, so that link is faulty.\n"
                "Turn off IOMMU or PCIe ACS in the firmware, or use one device with --device."
            )


def peak_memory(name: str) -> int | None:
    """Returns the most that this process has held on a device, if the device can tell."""
    if name != HOST:
        with suppress(RuntimeError, NotImplementedError):
            return torch.accelerator.max_memory_reserved(name)
        return None
    return peak_resident_memory()
