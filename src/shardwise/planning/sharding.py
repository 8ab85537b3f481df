"""How the processes of a training job divide its weights, gradients and optimizer state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sharding:
    engine: str
    stage: int = 0
    """As in ZeRO: from 1 the optimizer's state is divided, from 2 the gradients, and at 3 the weights."""
    offload: bool = False
    """Whether the divided state is kept on the host."""
    buffer_bytes: int = 0
    """Of the engine's communication buckets."""


SINGLE, DDP = Sharding("single"), Sharding("ddp")
FSDP, FSDP_OFFLOADED = Sharding("fsdp", 3), Sharding("fsdp", 3, offload=True)
