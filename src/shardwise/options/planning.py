"""The options of `plan`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge
from cyclopts import Parameter

from shardwise.options.base import Count, Location, Natural, Texts, Words, names_of
from shardwise.options.model import CacheOptions, ModelOptions
from shardwise.options.training import PlannedObjective, SavingOptions, TrainOptions


@dataclass(frozen=True, kw_only=True)
class JobOptions(CacheOptions, SavingOptions, PlannedObjective):
    task: Literal["generate", "eval", "train"] = "generate"
    """What the model is to do. --objective implies train."""
    hardware: str | None = None
    """Another machine's accelerators: 8xH100, 8x40GiB, or 24GiB,12GiB. --max-memory then describes it."""
    batch_size: Count | None = None
    """Prompts, or examples in a step. Default: 1 to generate, and 8 to train."""
    max_length: Annotated[int, Ge(2)] | None = None
    """Tokens in a sequence, new ones included; for grpo, in a prompt. Default: the model's context, up to 1024."""
    max_new_tokens: Count | None = None
    """Default: half of --max-length."""
    num_beams: Count = 1
    """Beams to search with."""
    num_return_sequences: Count = 1
    """Samples for each prompt."""
    lora_rank: Annotated[Natural, Parameter(alias="--lora-r")] = 0
    """Train a LoRA adapter of this rank; 0 trains every weight."""
    lora_target_modules: Words = ()
    """As in train."""
    lora_target_parameters: Words = ()
    """As in train."""
    freeze: Annotated[Texts, Parameter(metavar="PATTERN")] = ()
    """As in train."""
    optimizer: Literal["adamw", "adafactor", "sgd"] = "adamw"
    """As in train."""
    gradient_checkpointing: bool | Literal["auto", "on", "off"] = "auto"
    """As in train."""
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """As in train."""
    output_dir: Location | None = None
    """The run's folder, whose disk is checked. Default: the current folder."""
    processes: Count | None = None
    """Default: the number that is fastest, or 1 for one prompt."""


@dataclass(frozen=True, kw_only=True)
class PlanOptions(ModelOptions, JobOptions):
    def for_training(self) -> dict[str, Any]:
        """Returns the options that `train` has too, without those that are left to its defaults."""
        shared = set(names_of(self)) & set(names_of(TrainOptions))
        return {name: value for name in shared if (value := getattr(self, name)) is not None}
