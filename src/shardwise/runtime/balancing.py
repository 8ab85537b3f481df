"""A mixture's own load-balancing loss, taken over each example alone so that no batching or layout changes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import sent
from shardwise.runtime.examples import Example
from shardwise.runtime.root import Root


@contextmanager
def router_logits(root: Root) -> Iterator[list[Tensor]]:
    """If a pass inside this block balances its experts, the list gets each router's logits, [tokens, experts]."""
    found: list[Tensor] = []
    if not root.balances_experts:
        yield found
        return

    def ask(_model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    def take(_model: nn.Module, _args: object, output: Any) -> None:
        found.extend(each.flatten(0, -2) for each in getattr(output, "router_logits", None) or ())

    with root.model.register_forward_pre_hook(ask, with_kwargs=True), root.model.register_forward_hook(take):
        yield found


def balancing_loss(
    root: Root, routers: Sequence[Tensor], examples: Sequence[Example], tokens: Sequence[Tensor]
) -> Tensor:
    """The sum over examples of their loss times their targets. `tokens` has each example's rows of the logits."""
    loss_of = compat.balancing_loss_of(type(root.model))
    if loss_of is None or not routers:
        raise ShardwiseError(
            "no block of this model reports a router's logits to balance.\n"
            "Leave out --router-aux-loss-coef or, if the model has experts, upgrade transformers."
        )
    rows, lengths = torch.cat(list(tokens)), [len(each) for each in tokens]
    by_router = [logits.index_select(0, sent(rows, logits.device)).float().split(lengths) for logits in routers]
    experts, active = routers[0].shape[-1], root.structure.experts_per_token
    by_example = zip(examples, zip(*by_router, strict=True), strict=True)
    return torch.stack([each.targets(False) * loss_of(logits, experts, active) for each, logits in by_example]).sum()
