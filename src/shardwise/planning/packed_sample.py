"""Makes the matrix on which the speed of a model's quantised format is measured."""

from collections import Counter
from collections.abc import Iterable

from shardwise.machine.allocator import host_zeros
from shardwise.machine.rates import PackedSample
from shardwise.model.quantise import quantised_part
from shardwise.weights.sources import TensorSource

_TILES = 4  # With fewer, Python's share of a product would be timed too.


def packed_sample(sources: Iterable[TensorSource]) -> PackedSample | None:
    """Returns zeros in the format that most of these weights have. Nothing is read, and no page is written."""
    packed, sizes = [part for source in sources if (part := quantised_part(source)) and part.is_operand], Counter[str]()
    for source in packed:
        sizes[source.name] += source.nbytes
    if not packed:
        return None
    source = max(packed, key=lambda each: (sizes[each.name], each.shape[1]))
    rows = min(_TILES * source.tile_rows, source.length)
    parts = {
        name: host_zeros((part.span(0, rows)[1], *part.source.shape[1:]), part.dtype)
        for name, part in source.parts.items()
    }
    return PackedSample(source.name, (rows, source.shape[1]), source.matrix(parts, rows))
