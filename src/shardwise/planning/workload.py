"""What a job asks of a model, in the few numbers that memory and time depend on."""

from dataclasses import dataclass

from shardwise.examples import LengthShares


@dataclass(frozen=True)
class Generating:
    length: int
    """Of the longest prompt."""
    new_tokens: int
    prompts: int = 1
    rows: int = 1
    """For each prompt: its beams or samples."""
    batch_size: int | None = None
    length_shares: LengthShares = (1, 0)


@dataclass(frozen=True)
class Scoring:
    length: int
    """Of the longest example."""
    tokens: int
    """In all examples together."""
    batch_size: int | None = None
    length_shares: LengthShares = (1, 1)


@dataclass(frozen=True)
class Sharding:
    """How the processes divide the state of training."""

    engine: str
    stage: int = 0
    """As in ZeRO: from 1 the optimizer's state is divided, from 2 the gradients, and at 3 the weights."""
    offload: bool = False
    """Whether the divided state is kept on the host."""
    buffer_bytes: int = 0


SINGLE, DDP = Sharding("single"), Sharding("ddp")
FSDP, FSDP_OFFLOADED = Sharding("fsdp", 3), Sharding("fsdp", 3, offload=True)


@dataclass(frozen=True)
class Training:
    length: int
    tokens: int
    """For one process in one optimizer step, at most."""
    optimizer: str = "adamw"
    checkpointing: bool | None = None
    """None leaves it to the plan."""
    micro_batch_tokens: int | None = None
    lora: bool = False
    length_shares: LengthShares = (1, 1)
    processes: int = 1
    shardings: tuple[Sharding, ...] = (SINGLE,)
    """Those to choose from."""


Workload = Generating | Scoring | Training
