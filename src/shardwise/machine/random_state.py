"""torch's global random generators, which belong to the caller. Only unseeded sampling advances them.

All threads share them, so work that sets them or draws from them takes turns.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise.machine.capabilities import current_device

logger = logging.getLogger(__name__)

_GENERATORS, _TRAINING = threading.RLock(), threading.RLock()


def random_states(devices: Iterable[torch.device] = ()) -> dict[torch.device, Tensor]:
    """Returns the state of the CPU's generator, and of those of these devices."""
    accelerators = (device for device in devices if device.type not in ("cpu", "meta"))
    states = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators}
    return states | {torch.device("cpu"): torch.get_rng_state()}


def _set_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def drawing_from(states: Mapping[torch.device, Tensor]) -> Iterator[None]:
    """Gives the generators these states inside the block, and their own again afterwards."""
    before = random_states(states)
    _set_states(states)
    try:
        yield
    finally:
        _set_states(before)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restores the CPU's generator after work that runs other libraries' initialisers."""
    with _GENERATORS, drawing_from(random_states()):
        yield


@contextmanager
def one_run_at_a_time() -> Iterator[None]:
    """Waits for another thread's training run, and restores the CPU's generator afterwards.

    Other calls may use the generators between the run's steps, as a reward that generates in a thread of its own does.
    """
    if not _TRAINING.acquire(blocking=False):
        logger.warning("Another thread is training, and this run waits for it to end.")
        _TRAINING.acquire()
    try:
        with _GENERATORS:
            before = random_states()
        try:
            yield
        finally:
            with _GENERATORS:
                _set_states(before)
    finally:
        _TRAINING.release()


def fresh_seed() -> int:
    """Draws a seed from the CPU's generator, at a time when no training step is using that."""
    with _GENERATORS:
        return int(torch.randint(2**62, ()))


@contextmanager
def seeded(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seeds the CPU's generator and those of these devices, and restores them all afterwards."""
    with _GENERATORS, drawing_from(states := random_states(devices)):
        torch.default_generator.manual_seed(seed)
        for device in (device for device in states if device.type != "cpu"):
            with current_device(device):
                torch.get_device_module(device).manual_seed(seed)
        yield
