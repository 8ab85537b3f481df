"""A mixture's own load-balancing loss, taken over each example alone so that no batching or layout changes it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import sent
from shardwise.runtime.examples import Example
from shardwise.runtime.root import Root


def balancing_loss(
    root: Root, routers: Sequence[Tensor], examples: Sequence[Example], tokens: Sequence[Tensor]
) -> Tensor:
    """The sum over examples of their loss times their targets.

    `routers` has each router's logits, and `tokens` each example's rows of them.
    """
    loss_of = compat.balancing_loss_of(type(root.model))
    if loss_of is None or not routers:
        raise ShardwiseError(
            "no block of this model reports a router's logits to balance.\n"
            "Leave out --router-aux-loss-coef or, if the model has experts, upgrade transformers."
        )
    rows, lengths = torch.cat(list(tokens)), [len(each) for each in tokens]
    by_router = [
        each.flatten(0, -2).index_select(0, sent(rows, each.device)).float().split(lengths) for each in routers
    ]
    experts, active = routers[0].shape[-1], root.structure.experts_per_token
    by_example = zip(examples, zip(*by_router, strict=True), strict=True)
    return torch.stack([each.targets(False) * loss_of(logits, experts, active) for each, logits in by_example]).sum()
