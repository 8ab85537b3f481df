"""Gradient checkpointing. Weights are fetched inside the recomputed call, so streamed ones are read again."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwise.compat import runs_every_expert
from shardwise.compat.patching import attach
from shardwise.layouts.offload.inputs import BlockInputs
from shardwise.runtime.layers.recomputed import recomputed
from shardwise.runtime.root import Root


def checkpoint_blocks(root: Root, inputs: BlockInputs | None = None) -> None:
    """With `inputs`, each block's input waits for backward in a store, and not on its device."""
    for unit in root.structure.blocks:
        for block in {root.model.get_submodule(name) for name in unit.modules}:
            block.forward = partial(recomputed, block.forward)
            if inputs is not None:
                block.forward = partial(_storing_input, inputs, block.forward)


def checkpoint_other_layers(root: Root, *, gathered: bool) -> None:
    """Recompute the modules that multiply by a matrix without our linear layer, such as routers.

    Autograd would otherwise keep their cast, gathered or streamed weights until backward. If weights are `gathered`,
    experts are recomputed too, as each is a view that would keep its whole stack.
    """
    for unit in root.structure.blocks:
        matrices = [weight for weight in unit.weights if len(weight.shape) > 1 and not weight.tiled]
        matrices += [weight for weight in unit.weights if weight.active_experts and gathered]
        owners = {name.rpartition(".")[0] for weight in matrices for name in weight.names}
        outermost = [name for name in owners if not name.startswith(tuple(f"{other}." for other in owners))]
        # Llama 4's mixture computes its experts without calling their module.
        parents = {name: name.rpartition(".")[0] for name in outermost}
        outermost = [up if runs_every_expert(root.model.get_submodule(up)) else name for name, up in parents.items()]
        for module in {root.model.get_submodule(name) for name in outermost}:
            module.forward = partial(_recomputed_from_same_state, module, module.forward)


def _storing_input(inputs: BlockInputs, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not args and "hidden_states" in kwargs:  # it is a block's first argument, and only those by position are saved
        args = (kwargs.pop("hidden_states"),)
    with inputs.saving(args[0]) if args else nullcontext():
        return forward(*args, **kwargs)


def _recomputed_from_same_state(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer may leave its last state in an attribute, and would start from that the second time."""
    state = {name: value for name, value in vars(module).items() if value is None or isinstance(value, Tensor)}

    def from_state(*args: Any, **kwargs: Any) -> Any:
        attach(module, **state)
        return forward(*args, **kwargs)

    return recomputed(from_state, *args, **kwargs)
