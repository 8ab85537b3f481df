import numpy as np

from shardwise.runtime.layers.slot_table import SlotTable


def test_dead_branches_free_their_slots():
    slot_table = SlotTable.of_prompts(np.ones((1, 3), np.int64))
    for _ in range(40):
        slot_table = slot_table.selected([0, 0]).extended(capacity=3 + 40 + 2)
    assert (slot_table.slots.shape, slot_table.used) == ((2, 43), 44)
