"""The modules in which transformers stacks a block's experts, and the interface through which they compute."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from shardwise.compat.aliases import Config

_IMPLEMENTATION = "shardwise"
_ACTIVE = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def has_experts_interface(module: nn.Module) -> bool:
    """Whether it takes tokens, their experts and their routing weights, and lets its config choose the arithmetic."""
    return all(name in vars(module) for name in ("config", "has_gate", "has_bias", "is_transposed"))


def is_parallel_experts(module: nn.Module) -> bool:
    """Whether it is one stack, which takes rows that are sorted by expert and how many each expert has, as JetMoE's."""
    return type(module).__name__.endswith("ParallelExperts")


def runs_every_expert(module: nn.Module) -> bool:
    """Whether it is Llama 4's mixture, which gives every token to every expert, and zeroes those not chosen."""
    return type(module).__name__ == "Llama4TextMoe"


def expert_stacks(module: Any) -> dict[str, bool]:
    """The module's own stacks of experts, in their order of use, and for each whether its matrices are [in, out]."""
    if has_experts_interface(module):
        stacks = dict.fromkeys(("gate_up_proj" if module.has_gate else "up_proj", "down_proj"), module.is_transposed)
    elif type(module).__name__ == "Llama4TextExperts":
        stacks = dict.fromkeys(("gate_up_proj", "down_proj"), True)
    else:
        stacks = {"weight": False} if is_parallel_experts(module) else {}
    return stacks if stacks.keys() <= module._parameters.keys() else {}


def register_experts(forward: Callable[..., Tensor]) -> None:
    ExpertsInterface.register(_IMPLEMENTATION, forward)


def use_registered_experts(module: Any, *, used: bool) -> None:
    module.config._experts_implementation_internal = _IMPLEMENTATION if used else "eager"


def expert_activation(module: Any, projected: Tensor) -> Tensor:
    activated: Tensor = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
    return activated


def expert_norm(module: Any, outputs: Tensor, experts: Tensor) -> Tensor:
    """A few families normalise each expert's output before it is weighted."""
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, experts)
    return outputs


def has_usual_experts(module: Any) -> bool:
    """Whether each expert is two products with an activation between them, and its output is weighted as it is."""
    return has_experts_interface(module) and not getattr(module, "has_post_expert_norm", False)


def router_beside(parent: nn.Module, shape: tuple[int, int]) -> Tensor | None:
    """The matrix of [experts, width] in the module that holds both them and their router."""
    routers = (each for name, each in parent.named_parameters() if name.startswith(("router.", "gate.")))
    return next((each for each in routers if each.shape == shape), None)


def balancing_loss_of(model_class: type) -> Callable[..., Tensor] | None:
    """The family's own loss, if it takes each block's router logits, the number of experts and how many are active."""
    function = getattr(sys.modules[model_class.__module__], "load_balancing_loss_func", None)
    arguments = list(inspect.signature(function).parameters) if function else []
    return function if arguments[1:3] == ["num_experts", "top_k"] else None


def active_experts(model: nn.Module, config: Config) -> int:
    """How many experts of a block one token goes to."""
    named = (getattr(config, name, None) for name in _ACTIVE)
    of_routers = (getattr(module, "top_k", None) for module in model.modules())
    settings = (max(each) if isinstance(each, list | tuple) else each for each in (*named, *of_routers) if each)
    return int(next(settings, 1))
