"""The options that say what training optimises."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt
from cyclopts import Parameter
from pydantic import FiniteFloat

from shardwise.options.base import Count, Given
from shardwise.options.data import Sources

FrozenRole = Literal["teacher", "reference", "earlier reference"]
"""A teacher and a reference run in every step. An earlier reference scores the data and is gone before training."""


@dataclass(frozen=True)
class Needs:
    """Says what an objective needs of the options, the data and the plan."""

    learns_from: Literal["replies", "pairs", "prompts"]
    """An objective that learns from prompts samples their completions."""
    options: tuple[str, ...] = ()
    frozen: FrozenRole | None = None
    required: str | None = None
    """Names one of its options that must be given."""
    beta: float | None = None
    """This is the default, for an objective that learns nothing without one."""

    def frozen_at(self, beta: float | None) -> FrozenRole | None:
        """A reference that runs in every step is there for the KL term, so it is left out without `beta`."""
        return None if self.frozen == "reference" and not beta else self.frozen


_OF_SAMPLING = ("reward_funcs", "num_generations", "max_completion_length", "temperature")
ObjectiveName = Literal["sft", "dpo", "distill", "grpo"]
NEEDS: dict[str, Needs] = {
    "sft": Needs("replies"),
    "dpo": Needs("pairs", ("beta", "loss_type", "ref_model"), "earlier reference", beta=0.1),
    "distill": Needs("replies", ("teacher_model",), "teacher", required="teacher_model"),
    "grpo": Needs("prompts", ("beta", "ref_model", *_OF_SAMPLING), "reference", required="reward_funcs"),
}


@dataclass(frozen=True, kw_only=True)
class PlannedObjective(Given):
    """Holds the options of an objective that decide its memory, which `plan` takes too."""

    objective: ObjectiveName = "sft"
    """Learn replies (sft), preferences (dpo), a teacher's distribution (distill), or what earns rewards (grpo)."""
    beta: Annotated[FiniteFloat, Ge(0)] | None = None
    """How closely to keep to the reference. Default: 0.1 for dpo; 0, which is no KL term, for grpo."""
    ref_model: Annotated[Any, Parameter(metavar="MODEL")] = None
    """The reference. Default: the model as the run began."""
    teacher_model: Annotated[Any, Parameter(metavar="MODEL")] = None
    """For distill: a model of any size with the same tokenizer."""
    num_generations: Annotated[int, Ge(2)] = 8
    """For grpo: completions of each prompt."""
    max_completion_length: Count = 512
    """For grpo: the most tokens in a completion."""

    @property
    def needs(self) -> Needs:
        return NEEDS[self.objective]

    @property
    def samples(self) -> bool:
        return self.needs.learns_from == "prompts"

    @property
    def frozen_model(self) -> Any:
        """Returns the teacher or the reference that was given, if one was."""
        return self.teacher_model if self.needs.frozen == "teacher" else self.ref_model


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(PlannedObjective):
    loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """For dpo, as in TRL."""
    reward_funcs: Annotated[Sources, Parameter(metavar="FILE.py:NAME")] = ()
    """For grpo: functions whose results are summed. In Python, also the functions themselves."""
    temperature: Annotated[FiniteFloat, Gt(0)] = 1
    """For grpo's sampling."""
