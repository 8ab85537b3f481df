"""Holds the state that a layout shares with its passes."""

from weakref import WeakSet

import torch

from shardwise.kernels.replay.step import Recorder, ReplayedStep
from shardwise.runtime.cache.folder import PrefixFolder
from shardwise.runtime.cache.paged import PagedCache
from shardwise.runtime.limits import CacheShape


class DeviceContext:
    """The layout sets the device and the recorder. Decodings borrow the cache and register their steps."""

    def __init__(self, input_device: str | torch.device = "cpu", recorder: Recorder | None = None) -> None:
        self.input_device = torch.device(input_device)
        """Inputs go here, and the model's code between its blocks computes here."""
        self.recorder = recorder
        """It is None if this layout cannot record decoding steps."""
        self.cache: PagedCache | None = None
        """The last decoding left this, and the next takes it until it closes."""
        self.prefix_folder: PrefixFolder | None = None
        self.hooks = frozenset[object]()
        """The user's hooks must see every token, so with any, no step is replayed and no prefix is kept or used."""
        self._steps = WeakSet[ReplayedStep]()

    def fit_cache(self, shape: CacheShape | None) -> None:
        """Resizes the KV cache, or drops it if `shape` is None."""
        cache, self.cache = self.cache, None
        if cache is not None and shape is not None:
            cache.resize(shape)
            self.cache = cache

    def new_step(self) -> ReplayedStep:
        self._steps.add(step := ReplayedStep())
        return step

    def drop_recordings(self) -> None:
        """Drops the recorded steps, which keep weights alive."""
        for step in self._steps:
            step.forget()
