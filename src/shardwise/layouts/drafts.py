"""Makes and drops the self draft: a 4-bit copy of each streamed matrix, on the device where it computes."""

from collections.abc import Iterator, Mapping

from transformers.pytorch_utils import Conv1D

from shardwise.compat import Model
from shardwise.formats.bitsandbytes.scheme import Scheme
from shardwise.formats.bitsandbytes.source import Quantising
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
    missing = [(weight, lazy) for weight, lazy in _streamed(model, structure, places) if lazy.draft is None]
    for weight, lazy in tracked("Making the draft", missing) if missing else ():
        for source in lazy.upcoming:
            source.read_ahead()
        flipped = isinstance(model.get_submodule(weight.names[0].rpartition(".")[0]), Conv1D)
        lazy.draft = Quantising(lazy.source.transposed() if flipped else lazy.source, Scheme("nf4")).held(
            str(lazy.device)
        )


def drop_drafts(model: Model, structure: Structure, places: Mapping[str, Place]) -> None:
    for _, lazy in _streamed(model, structure, places):
        lazy.draft = None
