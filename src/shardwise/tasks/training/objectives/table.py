"""The objectives, by the names that `--objective` takes."""

from shardwise.tasks.training.objectives.base import Objective
from shardwise.tasks.training.objectives.distill import Distill
from shardwise.tasks.training.objectives.dpo import Dpo
from shardwise.tasks.training.objectives.grpo import Grpo
from shardwise.tasks.training.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "distill": Distill, "grpo": Grpo}
