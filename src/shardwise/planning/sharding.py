"""How the processes of a training job divide its weights, gradients and optimizer state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sharding:
    trainer: str
    stage: int = 0
    """As in ZeRO: from 1 the optimizer's state is divided, from 2 the gradients, and at 3 the weights."""
    offloaded: tuple[str, ...] = ()
    """Which of "weights", "gradients" and "optimizer" have their shards on the host."""
    buffer_bytes: int = 0
    """Of the trainer's communication buckets, and of the weights that it gathers early or keeps whole."""

    @property
    def offload(self) -> bool:
        return bool(self.offloaded)


SINGLE, DDP = Sharding("single"), Sharding("ddp")
FSDP, FSDP_OFFLOADED = Sharding("fsdp", 3), Sharding("fsdp", 3, ("weights", "gradients", "optimizer"))
