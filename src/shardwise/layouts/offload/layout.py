"""Gives each trained matrix a store for its weight, its gradient and each of the optimizer's moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.offload.gradient import Gradient
from shardwise.layouts.offload.workspace import Workspace
from shardwise.model.structure import Structure, Weight
from shardwise.planning.plan import Place, Plan
from shardwise.runtime.layers.trained_weight import trained_weight
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.stores import Store, fill


@dataclass(frozen=True)
class StoredMatrix:
    weight: Store
    gradient: Gradient
    moments: Mapping[str, Store]
    """By their names in the optimizer's state."""


def apply_offloaded(
    model: LoadedModel, plan: Plan, workspace: Workspace, moments: Sequence[str]
) -> dict[str, StoredMatrix]:
    """Lays the model out, and returns its matrices by name. Biases, norms and adapters stay ordinary parameters."""
    matrices: dict[str, StoredMatrix] = {}

    def offload(weight: Weight, place: Place) -> Tensor:
        name, tiers = weight.names[0], place.tiers
        values, sums = (
            workspace.store(weight.shape, tier, copied_to=place.computes) for tier in (tiers.weights, tiers.gradients)
        )
        fill(values, model.spec.sources[name])
        state = {kind: workspace.store(weight.shape, tiers.optimizer) for kind in moments}
        matrices[name] = StoredMatrix(values, Gradient(sums, workspace.link(place.computes)), state)
        return trained_weight(values, matrices[name].gradient, place.computes)

    model.apply(plan, offload)
    check_mapped_files()
    _read_ahead_in_backward(model.root.structure, matrices)
    return matrices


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
