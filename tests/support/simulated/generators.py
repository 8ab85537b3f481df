"""Each device has a random generator of its own, as a GPU has. Restoring the CPU's does not restore it."""

import contextlib

import torch

from tests.support.simulated.memory import MEMORIES

GENERATORS = [torch.Generator().manual_seed(index) for index in range(len(MEMORIES))]


@contextlib.contextmanager
def drawing_on(index):
    """The CPU's kernels do the drawing, so its generator stands in for the device's meanwhile."""
    hosts = torch.get_rng_state()
    torch.set_rng_state(GENERATORS[index].get_state())
    try:
        yield
    finally:
        GENERATORS[index].set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)
