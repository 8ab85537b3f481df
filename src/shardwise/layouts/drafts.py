"""Makes and drops the self draft: a 4-bit copy of each streamed matrix, on the device where it computes."""

from collections.abc import Iterator, Mapping

from transformers.pytorch_utils import Conv1D

from shardwise.compat import Model
from shardwise.model.structure import Structure, Weight
from shardwise.planning.plan import Place
from shardwise.progress import tracked
from shardwise.runtime.layers.lazy_weight import LazyWeight


def _streamed(model: Model, structure: Structure, places: Mapping[str, Place]) -> Iterator[tuple[Weight, LazyWeight]]:
    for unit in structure.units:
        if unit.name in places and places[unit.name].of_dense.streamed:
            pairs = ((weight, model.get_parameter(weight.names[0])) for weight in unit.drafted)
            yield from ((weight, lazy) for weight, lazy in pairs if isinstance(lazy, LazyWeight))


def make_drafts(model: Model, structure: Structure, places: Mapping[str, Place]) -> None:
    missing = [(weight, lazy) for weight, lazy in _streamed(model, structure, places) if not lazy.has_draft]
    for weight, lazy in tracked("Making the draft", missing) if missing else ():
        lazy.make_draft(inputs_first=isinstance(model.get_submodule(weight.names[0].rpartition(".")[0]), Conv1D))


def drop_drafts(model: Model, structure: Structure, places: Mapping[str, Place]) -> None:
    for _, lazy in _streamed(model, structure, places):
        lazy.drop_draft()
