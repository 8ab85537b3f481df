"""The rows for two or more cards. Each does another row's job in one process, with every card open to the planner.

The peer is the planner's best layout with nothing in flight: one card, or cards that take turns.
"""

from dataclasses import replace
from unittest import mock

import shardwise
from shardwise.machine.devices import accelerators
from shardwise.planning import search

_SEQUENCES = {"scoring": 16, "lora": 8, "full": 8, "batch": 1}
"""Says how many micro-batches each row's job can have. Decoding is only meant to be no slower."""


def _on_all_cards(work, *arguments):
    def anywhere(real):
        return lambda *model, device, **options: real(*model, **options)

    with mock.patch.multiple(shardwise, load=anywhere(shardwise.load), train=anywhere(shardwise.train)):
        return work(*arguments)


def _row(row, sequences, cards):
    def peer(setting, shape):
        with mock.patch.object(search, "overlaps", return_value=False):
            return _on_all_cards(row.ours, setting, shape, setting.scratch / "profile.txt")

    return replace(
        row,
        ours=lambda *arguments: _on_all_cards(row.ours, *arguments),
        peer=peer,
        target=f"{max(0.9 * cards * sequences / (sequences + cards - 1), 1):.1f} times the peer",
        limit=lambda plan, limits: cards * row.limit(plan, limits),
    )


def with_all_cards(rows):
    """Puts these rows before the others, if the machine has several cards."""
    cards = len(accelerators())
    return {f"{name}-on-all": _row(rows[name], each, cards) for name, each in _SEQUENCES.items() if cards > 1} | rows
