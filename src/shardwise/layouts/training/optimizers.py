"""Builds the optimizer, and moves its state to and from tensors under the model's own names."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from transformers.optimization import Adafactor

from shardwise.machine.capabilities import capabilities
from shardwise.options.training import OptimizerOptions
from shardwise.weights.sources import TensorSource


def build_optimizer(
    parameters: Mapping[str, nn.Parameter], matrices: set[str], options: OptimizerOptions
) -> torch.optim.Optimizer:
    """Weight decay applies only to `matrices`. The trainer sets the learning rate before each step."""
    groups = [
        {"params": members, "weight_decay": options.weight_decay * decays}
        for decays in (True, False)
        if (members := [parameter for name, parameter in parameters.items() if (name in matrices) == decays])
    ] or [{"params": []}]  # a model that offloads its matrices may have no other parameter
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, foreach=False)
    if options.optimizer == "adafactor":  # as transformers' Trainer sets it up
        adafactor: torch.optim.Optimizer = Adafactor(groups, lr=1e-3, scale_parameter=False, relative_step=False)
        return adafactor
    # foreach, torch's default on a GPU, would make a temporary copy of all the parameters at once.
    fused = all(capabilities(parameter.device).fused_optimizer for parameter in parameters.values())
    return torch.optim.AdamW(groups, betas=(options.adam_beta1, options.adam_beta2), fused=fused, foreach=False)


def state_of(optimizer: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """Keys look like `transformer.wte.weight/exp_avg`."""
    return {
        f"{name}/{kind}": value if isinstance(value, Tensor) else torch.tensor(float(value))
        for name, parameter in parameters.items()
        for kind, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def restore_state(
    optimizer: torch.optim.Optimizer,
    parameters: Mapping[str, nn.Parameter],
    saved: Mapping[str, TensorSource],
    read_for: Callable[[nn.Parameter, TensorSource], Tensor],
) -> None:
    for key, source in saved.items():
        name, _, kind = key.rpartition("/")
        parameter = parameters[name]
        if kind == "step":
            value = source.read(device=parameter.device if optimizer.defaults.get("fused") else "cpu")
        else:
            value = read_for(parameter, source)
        optimizer.state[parameter][kind] = value
