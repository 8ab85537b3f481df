"""Trains in one process, with the matrices' state in stores. torch's own optimizer updates them a tile at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.offload.gradient import Gradient
from shardwise.layouts.offload.workspace import Link, StagingBuffer, Workspace
from shardwise.layouts.training.base import build_optimizer
from shardwise.layouts.training.single import SingleProcessTrainer
from shardwise.model.structure import Structure, Weight
from shardwise.options.training import OptimizerOptions
from shardwise.planning.plan import Place, Plan
from shardwise.planning.workloads.training_costs import MOMENTS
from shardwise.runtime.layers.trained_weight import trained_weight
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.sources import MemoryTensor, TensorSource
from shardwise.weights.stores import FileStore, MemoryStore, Store, fill

_HOST = torch.device("cpu")
_PARTS = 4  # of a staging buffer: a weight, its gradient and two moments


@dataclass(frozen=True)
class StoredMatrix:
    weight: Store
    gradient: Gradient
    moments: Mapping[str, Store]
    """By their names in the optimizer's state."""


@dataclass(frozen=True)
class _Tile:
    name: str
    first: int
    buffer: StagingBuffer
    weight: Tensor
    gradient: Tensor
    moments: dict[str, Tensor]
    copies: list[tuple[Store, Tensor]]
    """Those of the weight and the moments that are not updated in place, with the stores that they go back to."""


class TiledOptimizer:
    """While one tile is updated, threads read the next and write the last.

    A matrix is updated on its device if all its state is there, and otherwise on the host.
    """

    def __init__(self, matrices: Mapping[str, StoredMatrix], options: OptimizerOptions, link: Link) -> None:
        self._matrices, self._options, self._link = matrices, options, link
        self._steps = dict.fromkeys(matrices, 0)
        self._factors: dict[str, dict[str, Any]] = {name: {} for name in matrices}
        """Adafactor's state, which is small and stays on the host."""

    def step(self, learning_rate: float, factor: float) -> None:
        """`factor` multiplies the gradients first."""
        if self._options.optimizer == "adafactor":
            for name in self._matrices:
                self._update_whole(name, learning_rate, factor)
            return
        # Taking a tile starts to read it, so each pair has the next tile on its way.
        for tile, _ in pairwise(chain(self._tiles(), [None])):
            assert tile is not None
            self._update_tile(tile, learning_rate, factor)
        self._link.wait()
        self._steps = {name: count + 1 for name, count in self._steps.items()}

    def state(self) -> dict[str, TensorSource]:
        """Returns the state under the keys that an ordinary optimizer's state has."""
        state: dict[str, TensorSource] = {}
        for name, matrix in self._matrices.items():
            small = {"step": self._steps[name]} if matrix.moments else self._factors[name]
            for kind, value in small.items():
                state[f"{name}/{kind}"] = MemoryTensor(torch.as_tensor(value, dtype=torch.float32))
            state |= {f"{name}/{kind}": store for kind, store in matrix.moments.items()}
        return state

    def restore(self, state: Mapping[str, TensorSource]) -> None:
        for key, source in state.items():
            name, _, kind = key.rpartition("/")
            moments = self._matrices[name].moments
            if kind in moments:
                fill(moments[kind], source)
            elif moments:
                self._steps[name] = int(source.read())
            else:
                self._factors[name][kind] = source.read()

    def _tiles(self) -> Iterator[_Tile]:
        size = self._link.size // _PARTS
        for name, matrix in self._matrices.items():
            for rows in matrix.gradient.tiles:
                start, count = matrix.gradient.span(rows)
                for first in range(start, start + count, size):
                    yield self._read(name, first, min(size, start + count - first), matrix.gradient.is_zero(rows))

    def _read(self, name: str, first: int, count: int, zero_gradient: bool) -> _Tile:
        matrix, buffer = self._matrices[name], self._link.next_buffer()
        stores = [matrix.gradient.store, matrix.weight, *matrix.moments.values()]
        devices = {store.tensor.device if isinstance(store, MemoryStore) else _HOST for store in stores}
        device = devices.pop() if len(devices) == 1 else _HOST
        tensors, copies = [], []
        for store, room in zip(stores, buffer.numbers.split(self._link.size // _PARTS), strict=False):
            if isinstance(store, MemoryStore) and store.tensor.device == device:
                tensors.append(store.numbers(first, count))
                continue
            tensors.append(copy := room[:count])
            if store is not matrix.gradient.store:
                copies.append((store, copy))
            elif zero_gradient:
                continue
            if isinstance(store, FileStore):
                buffer.start(store.load, first, copy)
            else:
                store.load(first, copy)
        gradient, weight, *moments = tensors
        if zero_gradient:
            gradient.zero_()
        return _Tile(name, first, buffer, weight, gradient, dict(zip(matrix.moments, moments, strict=True)), copies)

    def _update_tile(self, tile: _Tile, learning_rate: float, factor: float) -> None:
        tile.buffer.wait()
        steps = torch.full((), self._steps[tile.name], dtype=torch.float32, device=tile.weight.device)
        state = {"step": steps, **tile.moments} if tile.moments else {}
        self._optimize(tile.weight, tile.gradient, state, learning_rate, factor)
        for store, values in tile.copies:
            if isinstance(store, FileStore):
                tile.buffer.start(store.save, tile.first, values)
            else:
                store.save(tile.first, values)

    def _update_whole(self, name: str, learning_rate: float, factor: float) -> None:
        """Adafactor scales its update by statistics of the whole matrix."""
        matrix = self._matrices[name]
        weight, gradient = matrix.weight.read(), matrix.gradient.store.read()
        for rows in filter(matrix.gradient.is_zero, matrix.gradient.tiles):
            gradient.view(-1, matrix.gradient.columns)[rows.start : rows.stop] = 0
        self._optimize(weight, gradient, self._factors[name], learning_rate, factor)
        fill(matrix.weight, MemoryTensor(weight))

    def _optimize(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Any], learning_rate: float, factor: float
    ) -> None:
        parameter = torch.nn.Parameter(weight)
        parameter.grad = gradient if factor == 1 else gradient.mul_(factor)
        optimizer = build_optimizer({"matrix": parameter}, {"matrix"}, self._options)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.state[parameter] = state
        optimizer.step()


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
