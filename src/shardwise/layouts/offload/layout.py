"""Gives each trained matrix a store for its weight, its gradient and each of the optimizer's moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from shardwise.layouts.apply import Layout
from shardwise.layouts.offload.gradient import Gradient
from shardwise.layouts.offload.workspace import Workspace
from shardwise.model.structure import Weight
from shardwise.planning.plan import Place, Plan
from shardwise.runtime.layers.trained_weight import trained_weight
from shardwise.runtime.root import Root
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.sources import TensorSource
from shardwise.weights.stores import Store, fill


@dataclass(frozen=True)
class StoredMatrix:
    weight: Store
    gradient: Gradient
    moments: Mapping[str, Store]
    """By their names in the optimizer's state."""


class OffloadedLayout(Layout):
    """It is applied once. Biases, norms and adapters are small, and stay ordinary parameters."""

    def __init__(
        self, root: Root, sources: Mapping[str, TensorSource], workspace: Workspace, moments: Sequence[str]
    ) -> None:
        super().__init__(root, sources)
        self.workspace, self._moments = workspace, moments
        self.matrices: dict[str, StoredMatrix] = {}

    def apply(self, plan: Plan) -> None:
        super().apply(plan)
        check_mapped_files()
        self._read_ahead_in_backward()

    def _fetch(self, weight: Weight, place: Place, *, widen: bool) -> Tensor:
        if not weight.offloadable:
            return super()._fetch(weight, place, widen=widen)
        name, workspace = weight.names[0], self.workspace
        tiers = place.tiers
        values, sums = (
            workspace.store(weight.shape, tier, copied_to=place.computes) for tier in (tiers.weights, tiers.gradients)
        )
        fill(values, self._sources[name])
        moments = {kind: workspace.store(weight.shape, tiers.optimizer) for kind in self._moments}
        self.matrices[name] = StoredMatrix(values, Gradient(sums, workspace.link(place.computes)), moments)
        return trained_weight(values, self.matrices[name].gradient, place.computes)

    def _read_ahead_in_backward(self) -> None:
        """While a unit's gradients are summed, the unit before it is read into the page cache."""
        stored = [
            [self.matrices[weight.names[0]] for weight in unit.weights if weight.offloadable]
            for unit in self.root.structure.units
            if not unit.lookup_only
        ]
        for before, after in pairwise(filter(None, stored)):
            for matrix in after:
                matrix.gradient.upcoming = [(each.weight, each.gradient) for each in before]
