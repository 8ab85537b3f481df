"""Swaps activation functions that are spelt out in Python for torch's single operation."""

from torch import nn
from transformers import activations

_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation)


def fuse_activations(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) in _TANH_GELUS:
                setattr(module, name, nn.GELU(approximate="tanh"))
