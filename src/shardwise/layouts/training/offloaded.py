"""Trains in one process, with the matrices' state in stores. torch's own optimizer updates them a tile at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.offload import Gradient, StagingBuffer, Workspace
from shardwise.layouts.training.single import SingleProcessTrainer
from shardwise.model.structure import Structure, Weight
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Place, Plan
from shardwise.planning.workloads.training_costs import MOMENTS
from shardwise.runtime.layers.trained_weight import trained_weight
from shardwise.runtime.trainer import build_optimizer
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.sources import MemoryTensor, TensorSource
from shardwise.weights.stores import FileStore, MemoryStore, Store, fill

_HOST = torch.device("cpu")
_PARTS = 4  # of a staging buffer: a weight, its gradient and two moments
_Optimize = Callable[[Tensor, Tensor, dict[str, Any]], None]
"""Updates a weight from its gradient and the optimizer's state."""


@dataclass
class _StoredMatrix:
    weight: Store
    gradient: Gradient
    moments: Mapping[str, Store]
    """By their names in the optimizer's state."""
    small_state: dict[str, Any]
    """The rest of that state stays on the host: AdamW's count of steps, or all of Adafactor's."""


class OffloadedTrainer(SingleProcessTrainer):
    """The trainer that it extends trains the ordinary parameters, such as biases and norms."""

    def __init__(self, model: LoadedModel, plan: Plan, options: OptimizerOptions, workspace: Workspace) -> None:
        self._workspace, self._matrices = workspace, dict[str, _StoredMatrix]()
        model.apply(plan, partial(self._offload, model.spec.sources, MOMENTS[options.optimizer]))
        check_mapped_files()
        _read_ahead_in_backward(model.root.structure, self._matrices)
        super().__init__(model, plan, options)
        self._link = workspace.link(plan.first_device)

    def _offload(
        self, sources: Mapping[str, TensorSource], kinds: Sequence[str], weight: Weight, place: Place
    ) -> Tensor:
        """Gives a trained matrix a store for its weight, its gradient and each of the optimizer's moments."""
        name, tiers, store = weight.names[0], place.tiers, partial(self._workspace.store, weight.shape)
        values, sums = (store(tier, copied_to=place.computes) for tier in (tiers.weights, tiers.gradients))
        fill(values, sources[name])
        gradient = Gradient(sums, self._workspace.link(place.computes))
        moments = {kind: store(tiers.optimizer) for kind in kinds}
        self._matrices[name] = _StoredMatrix(values, gradient, moments, {"step": 0} if moments else {})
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

    def _optimizer_state(self) -> dict[str, TensorSource]:
        state = super()._optimizer_state()
        for name, matrix in self._matrices.items():
            for kind, value in matrix.small_state.items():
                state[f"{name}/{kind}"] = MemoryTensor(torch.as_tensor(value, dtype=torch.float32))
            state |= {f"{name}/{kind}": store for kind, store in matrix.moments.items()}
        return state

    def _restore_optimizer(self, state: Mapping[str, TensorSource]) -> None:
        for key, source in state.items():
            name, _, kind = key.rpartition("/")
            if (matrix := self._matrices.get(name)) is None:
                super()._restore_optimizer({key: source})
            elif kind in matrix.moments:
                fill(matrix.moments[kind], source)
            else:
                matrix.small_state[kind] = source.read()

    def _update(self, learning_rate: float, factor: float) -> None:
        super()._update(learning_rate, factor)
        self._workspace.wait()
        optimize = partial(self._optimize, learning_rate, factor)
        if self._options.optimizer == "adafactor":
            for matrix in self._matrices.values():
                _update_whole(matrix, optimize)
            return
        # Taking a tile's update starts to read it, so threads read the next tile and write the last meanwhile.
        for update, _ in pairwise(chain(self._tile_updates(), [None])):
            assert update is not None
            update(optimize)
        self._workspace.wait()
        for matrix in self._matrices.values():
            matrix.small_state = {kind: steps + 1 for kind, steps in matrix.small_state.items()}

    def _tile_updates(self) -> Iterator[Callable[[_Optimize], None]]:
        size = self._link.size // _PARTS
        for matrix in self._matrices.values():
            for rows in matrix.gradient.tiles:
                (start, count), is_zero = matrix.gradient.span(rows), matrix.gradient.is_zero(rows)
                for first in range(start, start + count, size):
                    yield _read_tile(matrix, self._link.next_buffer(), first, min(size, start + count - first), is_zero)

    def _optimize(
        self, learning_rate: float, factor: float, weight: Tensor, gradient: Tensor, state: dict[str, Any]
    ) -> None:
        parameter = torch.nn.Parameter(weight)
        parameter.grad = gradient if factor == 1 else gradient.mul_(factor)
        optimizer = build_optimizer({"matrix": parameter}, {"matrix"}, self._options)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.state[parameter] = state
        optimizer.step()


def _read_tile(
    matrix: _StoredMatrix, buffer: StagingBuffer, first: int, count: int, zero_gradient: bool
) -> Callable[[_Optimize], None]:
    """Starts to read a tile, and returns its update. That runs on a device if all the state is there."""

    def transfer(store: Store, copy: Callable[[int, Tensor], None], values: Tensor) -> None:
        if isinstance(store, FileStore):
            buffer.start(copy, first, values)
        else:
            copy(first, values)

    stores = [matrix.gradient.store, matrix.weight, *matrix.moments.values()]
    devices = {store.tensor.device if isinstance(store, MemoryStore) else _HOST for store in stores}
    device = devices.pop() if len(devices) == 1 else _HOST
    tensors, copies = [], []
    for store, room in zip(stores, buffer.numbers.split(len(buffer.numbers) // _PARTS), strict=False):
        if isinstance(store, MemoryStore) and store.tensor.device == device:
            tensors.append(store.numbers(first, count))
            continue
        tensors.append(copy := room[:count])
        if store is not matrix.gradient.store:
            copies.append((store, copy))
        elif zero_gradient:
            continue
        transfer(store, store.load, copy)
    gradient, weight, *moments = tensors

    def update(optimize: _Optimize) -> None:
        buffer.wait()
        state = {kind: weight.new_full((), float(steps)) for kind, steps in matrix.small_state.items()}
        state |= zip(matrix.moments, moments, strict=True)
        optimize(weight, gradient.zero_() if zero_gradient else gradient, state)
        for store, values in copies:
            transfer(store, store.save, values)

    return update


def _update_whole(matrix: _StoredMatrix, optimize: _Optimize) -> None:
    """Adafactor scales its update by statistics of the whole matrix."""
    weight, gradient = matrix.weight.read(), matrix.gradient.store.read()
    for rows in filter(matrix.gradient.is_zero, matrix.gradient.tiles):
        gradient.view(-1, matrix.gradient.columns)[rows.start : rows.stop] = 0
    optimize(weight, gradient, matrix.small_state)
    fill(matrix.weight, MemoryTensor(weight))


def _read_ahead_in_backward(structure: Structure, matrices: Mapping[str, _StoredMatrix]) -> None:
    """While a unit's gradients are summed, the unit before it is read into the page cache."""
    stored = [
        [matrices[weight.names[0]] for weight in unit.weights if weight.offloadable]
        for unit in structure.units
        if not unit.lookup_only
    ]
    for before, after in pairwise(filter(None, stored)):
        for matrix in after:
            matrix.gradient.upcoming += [(each.weight, each.gradient) for each in before]
