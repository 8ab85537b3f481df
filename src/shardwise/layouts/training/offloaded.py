"""Training in one process, with the trained matrices, their gradients and their optimizer state in stores."""

import math
from collections.abc import Mapping

import torch

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.offload.layout import apply_offloaded
from shardwise.layouts.offload.workspace import Workspace
from shardwise.layouts.training.single import SingleProcessTrainer
from shardwise.layouts.training.tiled_update import TiledOptimizer
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workloads.training_costs import MOMENTS
from shardwise.weights.sources import TensorSource


class OffloadedTrainer(SingleProcessTrainer):
    """The trainer that it extends trains the ordinary parameters, such as biases and norms."""

    def __init__(self, model: LoadedModel, plan: Plan, options: OptimizerOptions, workspace: Workspace) -> None:
        self._matrices, self._workspace = apply_offloaded(model, plan, workspace, MOMENTS[options.optimizer]), workspace
        super().__init__(model, plan, options)
        self._tiled = TiledOptimizer(self._matrices, options, workspace.link(plan.first_device).staging)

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
