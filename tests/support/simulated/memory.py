"""Each simulated device counts its bytes, and fails past its capacity."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass

from torch import OutOfMemoryError


@dataclass
class Memory:
    live: int = 0
    peak: int = 0
    capacity: float = float("inf")


MEMORIES = [Memory() for _ in range(4)]


class Allocation:
    """It holds its bytes for as long as it lives."""

    size = 0

    def __init__(self, index, size):
        self.memory = memory = MEMORIES[index]
        if memory.live + size > memory.capacity:
            raise OutOfMemoryError(f"{size} bytes asked for, with {memory.live} of {memory.capacity} in use")
        self.size = size
        memory.live += size
        memory.peak = max(memory.peak, memory.live)

    def __del__(self):
        self.memory.live -= self.size


@contextmanager
def limited(capacities):
    """Limits what is allocated from here on, by device name. Gives a function that returns those peaks."""
    gc.collect()
    before = {f"sim:{index}": (memory, memory.live) for index, memory in enumerate(MEMORIES)}
    for name, (memory, live) in before.items():
        memory.peak, memory.capacity = live, live + capacities.get(name, float("inf"))
    try:
        yield lambda: {name: memory.peak - live for name, (memory, live) in before.items() if memory.peak > live}
    finally:
        for memory in MEMORIES:
            memory.capacity = float("inf")
