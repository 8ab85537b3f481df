"""Divides examples among passes. Each bundle of their indices stays whole."""

from collections.abc import Sequence

from shardwise.runtime.examples import Example, shared_length
from shardwise.runtime.limits import BatchLimit

Groups = list[list[int]]
_SAVED_BY_SHARING = 0.75  # in training, where each sequence still keeps a shared token's keys and values


def fullest_passes(examples: Sequence[Example], bundles: Groups, most: int) -> Groups:
    """First-fit decreasing packing. The fullest pass runs first, so that the others can reuse its memory."""

    def size(indices: list[int]) -> int:
        return sum(len(examples[index].input_ids) for index in indices)

    groups: Groups = []
    room: list[int] = []
    for bundle in sorted(bundles, key=size, reverse=True):
        needed = size(bundle)
        at = next((at for at, left in enumerate(room) if left >= needed), len(room))
        if at == len(room):
            groups.append([])
            room.append(most)
        groups[at] += bundle
        room[at] -= needed
    return sorted(groups, key=size, reverse=True)


def tree_passes(examples: Sequence[Example], bundles: Groups, most: int, *, training: bool) -> Groups:
    """For rows in which a common beginning is stored once."""

    def added(before: list[int], bundle: list[int]) -> int:
        size, last = 0, examples[before[-1]].input_ids if before else ()
        for ids in (examples[index].input_ids for index in bundle):
            size += len(ids) - int(shared_length(last[:-1], ids) * (_SAVED_BY_SHARING if training else 1))
            last = ids
        return size

    groups: Groups = []
    used = 0
    for bundle in sorted(bundles, key=lambda bundle: list(examples[bundle[0]].input_ids)):
        if not groups or (used := used + added(groups[-1], bundle)) > most:
            groups.append([])
            used = added([], bundle)
        groups[-1] += bundle
    return groups


def padded_passes(examples: Sequence[Example], bundles: Groups, limit: BatchLimit, encoder_decoder: bool) -> Groups:
    input_share, output_share = limit.length_shares
    groups: Groups = []
    longest = 0.0
    for bundle in sorted(bundles, key=lambda bundle: -max(examples[at].length(encoder_decoder) for at in bundle)):
        inputs = -(-max(len(examples[at].input_ids) for at in bundle) // limit.row_step) * limit.row_step
        own = max(inputs / input_share, max(len(examples[at].labels) for at in bundle) * encoder_decoder / output_share)
        longest = max(longest, own)
        if not groups or round((len(groups[-1]) + len(bundle)) * longest) > limit.tokens:
            groups.append([])
            longest = own
        groups[-1] += bundle
    return groups
