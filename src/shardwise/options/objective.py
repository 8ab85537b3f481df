"""The options that say what training optimises."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt
from cyclopts import Parameter
from pydantic import BeforeValidator, FiniteFloat

from shardwise.options.base import Count, Given, as_typed

ObjectiveName = Literal["sft", "dpo", "distill", "grpo"]
OPTIONS_OF: dict[str, tuple[str, ...]] = {
    "sft": (),
    "dpo": ("beta", "loss_type", "ref_model"),
    "distill": ("teacher_model",),
    "grpo": ("beta", "ref_model", "reward_funcs", "num_generations", "max_completion_length", "temperature"),
}


def _as_several(value: Any) -> object:
    return tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(Given):
    objective: ObjectiveName = "sft"
    """Learn replies (sft), preferences (dpo), a teacher's distribution (distill), or what earns rewards (grpo)."""
    beta: Annotated[FiniteFloat, Ge(0)] | None = None
    """How closely to keep to the reference. Default: 0.1 for dpo; 0, which is no KL term, for grpo."""
    loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """For dpo, as in TRL."""
    ref_model: Annotated[Any, Parameter(converter=as_typed, metavar="MODEL")] = None
    """The reference. Default: the model as the run began."""
    teacher_model: Annotated[Any, Parameter(converter=as_typed, metavar="MODEL")] = None
    """For distill: a model of any size with the same tokenizer."""
    reward_funcs: Annotated[
        tuple[Any, ...],
        BeforeValidator(_as_several),
        Parameter(
            converter=lambda _, tokens: tuple(token.value for token in tokens),
            consume_multiple=True,
            metavar="FILE.py:NAME",
        ),
    ] = ()
    """For grpo: functions whose results are summed. In Python, also the functions themselves."""
    num_generations: Annotated[int, Ge(2)] = 8
    """For grpo: completions of each prompt."""
    max_completion_length: Count = 512
    """For grpo: the most tokens in a completion."""
    temperature: Annotated[FiniteFloat, Gt(0)] = 1
    """For grpo's sampling."""
