"""How many steps a run has, and the learning rate at each."""

import math
from collections.abc import Callable
from fractions import Fraction

import torch
from transformers import get_scheduler

from shardwise.options.training import OptimizerOptions


def total_steps(options: OptimizerOptions, steps_in_epoch: int) -> int:
    return options.max_steps or math.ceil(Fraction(str(options.num_train_epochs)) * steps_in_epoch)


def learning_rates(options: OptimizerOptions, total: int) -> Callable[[int], float]:
    """transformers' schedule, as a function of the steps already taken."""
    peak, kind = options.learning_rate or 0.0, options.lr_scheduler_type
    kind = "constant_with_warmup" if kind == "constant" else kind
    stand_in = torch.optim.SGD([torch.zeros(())], lr=max(peak, 1e-6))
    warmup = options.warmup_steps or math.ceil(total * options.warmup_ratio)
    factor = get_scheduler(kind, stand_in, warmup, total).lr_lambdas[0]
    return lambda done: peak * float(factor(done))
