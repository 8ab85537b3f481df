"""The log-sum-exp of each row of logits, which is the softmax's normaliser."""

import torch
from torch import Tensor

from shardwise.kernels.library import launch, takes

_SHORTEST = 16  # one vector


def log_sum_exp(x: Tensor) -> Tensor:
    """From [rows, length] to [rows]. Where torch gives an infinity, this may give NaN instead."""
    rows, length = x.shape
    if not takes(x) or length < _SHORTEST:
        return x.logsumexp(1)
    y = x.new_empty(rows)
    launch("log_sum_exp", x.contiguous(), y, rows, length, torch.get_num_threads())
    return y
