"""Training in one process, with the trained matrices, their gradients and their optimizer state in stores."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.offload.gradient import Gradient
from shardwise.layouts.offload.workspace import Workspace
from shardwise.layouts.training.single import SingleProcessTrainer
from shardwise.layouts.training.tiled_update import StoredMatrix, TiledOptimizer
from shardwise.model.structure import Structure, Weight
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Place, Plan
from shardwise.planning.workloads.training_costs import MOMENTS
from shardwise.runtime.layers.trained_weight import trained_weight
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.sources import TensorSource
from shardwise.weights.stores import fill


class OffloadedTrainer(SingleProcessTrainer):
    """The trainer that it extends trains the ordinary parameters, such as biases and norms."""

    def __init__(self, model: LoadedModel, plan: Plan, options: OptimizerOptions, workspace: Workspace) -> None:
        self._workspace, self._matrices = workspace, dict[str, StoredMatrix]()
        model.apply(plan, partial(self._offload, model.spec.sources, MOMENTS[options.optimizer]))
        check_mapped_files()
        _read_ahead_in_backward(model.root.structure, self._matrices)
        super().__init__(model, plan, options)
        self._tiled = TiledOptimizer(self._matrices, options, workspace.link(plan.first_device))

    def _offload(
        self, sources: Mapping[str, TensorSource], moments: Sequence[str], weight: Weight, place: Place
    ) -> Tensor:
        """Gives a trained matrix a store for its weight, its gradient and each of the optimizer's moments."""
        name, tiers, store = weight.names[0], place.tiers, partial(self._workspace.store, weight.shape)
        values, sums = (store(tier, copied_to=place.computes) for tier in (tiers.weights, tiers.gradients))
        fill(values, sources[name])
        gradient = Gradient(sums, self._workspace.link(place.computes))
        self._matrices[name] = StoredMatrix(values, gradient, {kind: store(tiers.optimizer) for kind in moments})
        return trained_weight(values, gradient, place.computes)

    def weights(self) -> dict[str, TensorSource]:
        return super().weights() | {name: matrix.weight for name, matrix in self._matrices.items()}

    def _not_finite(self) -> list[str]:
        stored = (name for name, matrix in self._matrices.items() if not matrix.gradient.norm().isfinite())
        bad = {*super()._not_finite(), *stored}
        return [weight.names[0] for weight in self._root.structure.weights if weight.names[0] in bad]

    def _gradient_norm(self) -> float:
        norms = [matrix.gradient.norm().to(self._context.input_device) for matrix in self._matrices.values()]
        return math.hypot(super()._gradient_norm(), *torch.stack(norms).tolist())

    def _discard_gradients(self) -> None:
        super()._discard_gradients()
        for matrix in self._matrices.values():
            matrix.gradient.discard()

    def _update(self, learning_rate: float, factor: float) -> None:
        super()._update(learning_rate, factor)
        self._workspace.wait()
        self._tiled.step(learning_rate, factor)

    def _optimizer_state(self) -> dict[str, TensorSource]:
        return super()._optimizer_state() | self._tiled.state()

    def _restore_optimizer(self, state: Mapping[str, TensorSource]) -> None:
        stored = {key: source for key, source in state.items() if key.rpartition("/")[0] in self._matrices}
        self._tiled.restore(stored)
        super()._restore_optimizer({key: source for key, source in state.items() if key not in stored})


def _read_ahead_in_backward(structure: Structure, matrices: Mapping[str, StoredMatrix]) -> None:
    """While a unit's gradients are summed, the unit before it is read into the page cache."""
    stored = [
        [matrices[weight.names[0]] for weight in unit.weights if weight.offloadable]
        for unit in structure.units
        if not unit.lookup_only
    ]
    for before, after in pairwise(filter(None, stored)):
        for matrix in after:
            matrix.gradient.upcoming += [(each.weight, each.gradient) for each in before]
