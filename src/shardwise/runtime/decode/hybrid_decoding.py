"""Decoding for models with recurrent blocks, such as Mamba or gated delta nets, with or without attention beside them.

Keys and values go in the shared cache. Recurrent state cannot be shared, so each row has its own.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise import compat
from shardwise.runtime.decode.decoding import SharedDecoding
from shardwise.runtime.layers.kv_cache import hybrid_cache

FEWEST_IN_CHUNK = 2
"""A recurrent block takes a single token for a decoding step, and does not mask it if it is padding."""


class HybridDecoding(SharedDecoding):
    def _new_cache(self) -> Any:
        cache = hybrid_cache(self._own, self._root.model.config)
        self._stateful = list(filter(compat.holds_state, cache.layers))
        self._attends = any(map(compat.holds_keys, cache.layers))
        self._convolutions = compat.mixer_convolutions(self._root.model)
        return cache

    def _chunks(self, length: int, size: int) -> list[slice]:
        """Only the last can be a single token, and that one is never padding."""
        spare = size % self._root.scan_chunk if self._root.scan_chunk < size < length else 0
        size = max(size - spare, FEWEST_IN_CHUNK)
        return [slice(start, start + size) for start in range(0, length, size)]

    def _advance(self, **inputs: Any) -> Any:
        """Without attention, a mask covers only the new tokens. In a step, the slot table leaves padding out."""
        if self._own.lookup is not None:
            inputs["attention_mask"] = None
            for index, convolution in self._convolutions.items():  # a block may move while a stream is paused
                compat.move_states(self._cache.layers[index], convolution.weight.device)
        elif not self._attends and inputs["attention_mask"] is not None:
            inputs["attention_mask"] = inputs["attention_mask"][:, -inputs["input_ids"].shape[1] :]
        return super()._advance(**inputs)

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._positions))):
            index = torch.tensor(rows)
            for layer in self._stateful:
                compat.select_states(layer, index)
        super().select(rows)

    def state_per_row(self) -> int:
        """How many numbers of recurrent state each row has."""
        return sum(state[0].numel() for layer in self._stateful for state in compat.states_of(layer))
