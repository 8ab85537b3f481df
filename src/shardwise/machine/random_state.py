"""torch's global random generators, which belong to the caller. Only unseeded sampling advances them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from shardwise.machine.devices import HOST, current_device


@contextmanager
def random_state_kept() -> Iterator[None]:
    """The CPU's, for work that runs other libraries' initialisers."""
    state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(state)


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seeds the CPU's generator and those of these devices, and restores them all afterwards."""
    with random_state_kept(), ExitStack() as restore:
        torch.default_generator.manual_seed(seed)
        for device in (device for device in devices if device.type != HOST):
            module = torch.get_device_module(device)
            restore.callback(module.set_rng_state, module.get_rng_state(device), device)
            with current_device(device):
                module.manual_seed(seed)
        yield
