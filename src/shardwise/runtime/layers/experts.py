"""A mixture's experts, computed by one kernel or else one at a time. Only those that a router chose are read."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.kernels.replay.cuda_graph import host_turn
from shardwise.model.lora.layers import lora_of
from shardwise.runtime.layers.block_experts import Experts
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.linear import SUMS_IN_PLACE, autocast_input, project
from shardwise.sizes import GIB
from shardwise.weights.derived import lora_update

EXPERTS = "frozen_experts"
"""The attribute under which a layout gives a module its `Experts`."""
_READ_AHEAD_BYTES = GIB  # more could push the first experts out of the page cache before they are used
_Groups = dict[int, int]
"""Describes rows that are sorted by expert: the experts that have any, and how many each has."""


def use_sourced_experts(model: nn.Module, *, used: bool = True) -> None:
    """If not `used`, the modules get their own forward back."""
    for module in model.modules():
        if compat.has_experts_interface(module):
            compat.use_registered_experts(module, used=used and bool(compat.expert_stacks(module)))
        elif compat.is_parallel_experts(module) or compat.runs_every_expert(module):
            compat.detach(module, "forward")
            if used:
                forward = _parallel_experts if compat.is_parallel_experts(module) else _scaled_inputs
                compat.attach(module, forward=partial(forward, module))


def experts_in(module: nn.Module) -> Experts | None:
    return vars(module).get(EXPERTS)


def _routed(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    frozen, inputs = experts_in(module), (module, hidden_states, top_k_index, top_k_weights)
    # Only resident experts can be chosen without Python. For any others, a replayed step calls this again.
    y = frozen(*inputs) if frozen and frozen.is_resident else None
    return untraced(host_turn, _mixture, *inputs) if y is None else y


compat.register_experts(_routed)


def _mixture(module: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`tokens` is [tokens, width]. `chosen` and `weights` are [tokens, active experts]."""
    if (frozen := experts_in(module)) and (y := frozen(module, tokens, chosen, weights)) is not None:
        return y
    experts, order, groups = _sorted(chosen, module)
    first, second = compat.expert_stacks(module)

    def layer(name: str, rows: Tensor) -> Tensor:
        rows = _by_expert(rows, module, name, groups, inputs_first=module.is_transposed)
        return rows + getattr(module, f"{name}_bias")[experts].to(rows.dtype) if module.has_bias else rows

    rows = autocast_input(tokens).index_select(0, order // chosen.shape[-1])
    rows = compat.expert_activation(module, layer(first, rows))
    rows = compat.expert_norm(module, layer(second, rows), experts)
    rows = _by_token(rows, order, chosen)
    return (rows * weights[..., None]).sum(1).to(tokens.dtype)


def _scaled_inputs(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 weights an expert's input and not its output, so the experts that were not chosen give zeros."""
    tokens = hidden_states.flatten(0, -2)
    scores, logits = mixture.router(tokens)
    weights, chosen = scores.topk(mixture.top_k)
    return mixture.shared_expert(tokens) + untraced(_of_scaled_inputs, mixture.experts, tokens, chosen, weights), logits


def _of_scaled_inputs(module: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    _, order, groups = _sorted(chosen, module)
    rows = (tokens[:, None] * weights[..., None]).flatten(0, 1).index_select(0, order)
    gate, up = _by_expert(rows, module, "gate_up_proj", groups, inputs_first=True).chunk(2, -1)
    rows = _by_expert(up * module.act_fn(gate), module, "down_proj", groups, inputs_first=True)
    return _by_token(rows, order, chosen).sum(1)


def _parallel_experts(module: Any, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
    groups = {expert: size for expert, size in enumerate(expert_size) if size}
    _read_ahead(module, groups, len(inputs))
    return _by_expert(inputs, module, "weight", groups, inputs_first=False)


def _sorted(chosen: Tensor, module: nn.Module) -> tuple[Tensor, Tensor, _Groups]:
    """Sorts the router's choices, and starts reading them. Gives each row's expert, and its place among the choices."""
    experts, order = chosen.flatten().sort(stable=True)
    if chosen.is_meta:  # in a trace; the memory does not depend on how the rows are shared out
        return experts, order, {0: len(experts)}
    groups = dict(torch.stack(experts.cpu().unique_consecutive(return_counts=True), 1).tolist())
    _read_ahead(module, groups, len(chosen))
    return experts, order, groups


def _by_token(rows: Tensor, order: Tensor, chosen: Tensor) -> Tensor:
    """Undoes the sorting: [tokens, active experts, width]."""
    return rows.index_select(0, order.argsort()).view(*chosen.shape, rows.shape[-1])


def _read_ahead(module: nn.Module, groups: _Groups, tokens: int) -> None:
    """Starts reading these tokens' experts into the cache, and any that it has no room for into the page cache."""
    if frozen := experts_in(module):
        frozen.note(groups, tokens)
    left, stacks = _READ_AHEAD_BYTES, (getattr(module, name) for name in compat.expert_stacks(module))
    for weights in (stack.experts for stack in stacks if isinstance(stack, LazyWeight)):
        for source in (weights[expert].source for expert in groups if not weights[expert].cached):
            if left > 0:
                source.read_ahead()
                left -= source.packed_bytes or source.nbytes


def _by_expert(rows: Tensor, module: nn.Module, name: str, groups: _Groups, *, inputs_first: bool) -> Tensor:
    """Multiplies each group of rows by its own expert's matrix, and adds that expert's LoRA update if it has one."""
    stack, rows = getattr(module, name), autocast_input(rows)
    outputs = _grouped(rows, stack, groups, inputs_first)
    if isinstance(stack, LazyWeight) and outputs.requires_grad:
        outputs.register_hook(lambda _: _read_ahead(module, groups, 0))
    if lora := lora_of(module, name):
        factors = (lora.left, lora.right) if inputs_first else (lora.right, lora.left)
        down, up = (partial(_grouped, stack=each, groups=groups, inputs_first=inputs_first) for each in factors)
        outputs = outputs + lora_update(rows, down, up, lora.scale)
    return outputs


def _grouped(rows: Tensor, stack: Tensor, groups: _Groups, inputs_first: bool) -> Tensor:
    pairs = zip(rows.split_with_sizes([*groups.values()]), _matrices(stack, groups), strict=True)
    return torch.cat([project(part, matrix, None, inputs_first=inputs_first) for part, matrix in pairs])


def _matrices(stack: Tensor, groups: _Groups) -> Sequence[Tensor]:
    if isinstance(stack, LazyWeight):
        return [stack.experts[expert] for expert in groups]
    if not (stack.requires_grad and torch.is_grad_enabled()):
        return [stack[expert] for expert in groups]
    if getattr(stack, SUMS_IN_PLACE, False):
        return [_summing_in_place(stack, expert) for expert in groups]
    every = stack.unbind()  # indexing would make a gradient of the whole stack's size for each expert
    return [every[expert] for expert in groups]


def _summing_in_place(stack: Tensor, expert: int) -> Tensor:
    assert stack.grad is not None
    matrix = stack.detach()[expert].requires_grad_()
    matrix.grad = stack.grad[expert]
    compat.set_attributes(matrix, {SUMS_IN_PLACE: True})
    return matrix
