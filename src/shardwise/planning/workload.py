"""What a job asks of a model, in the few numbers that memory and time depend on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Generating:
    length: int
    """Of the longest prompt."""
    new_tokens: int
    prompts: int = 1
    rows: int = 1
    """For each prompt: its beams or samples."""
    batch_size: int | None = None


@dataclass(frozen=True)
class Scoring:
    length: int
    """Of the longest example."""
    tokens: int
    """In all examples together."""
    batch_size: int | None = None


@dataclass(frozen=True)
class Training:
    length: int
    tokens: int
    """In one optimizer step, at most."""
    optimizer: str = "adamw"
    checkpointing: bool | None = None
    """None leaves it to the plan."""
    micro_batch_tokens: int | None = None
    attention_dropout: bool = False
    lora: bool = False


Workload = Generating | Scoring | Training
