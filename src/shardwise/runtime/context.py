"""What running a model needs to know about its layout."""

from weakref import WeakSet

import torch

from shardwise.kernels.replay.step import Recorder, ReplayedStep
from shardwise.runtime.decode.prefix_cache import PrefixCache
from shardwise.runtime.limits import CacheShape


class DeviceContext:
    """Only the layout or trainer that made it changes it. A paused decoding reads it again at its next step."""

    def __init__(self, input_device: str | torch.device = "cpu", recorder: Recorder | None = None) -> None:
        self.input_device = torch.device(input_device)
        """Where inputs go, and where the model's code between its blocks computes."""
        self.recorder = recorder
        """None if this layout's decoding steps cannot be recorded."""
        self.cache: PrefixCache | None = None
        """What the latest generation left. A decoding takes it away while it runs."""
        self._steps = WeakSet[ReplayedStep]()

    def fit_cache(self, shape: CacheShape | None) -> None:
        """Make the kept cache take no more memory than a new plan has for it."""
        cache, self.cache = self.cache, None
        if cache is not None and cache.kept and shape is not None:
            cache.resize(shape)
            self.cache = cache

    def take_cache(self, shape: CacheShape) -> PrefixCache | None:
        self.fit_cache(shape)
        cache, self.cache = self.cache, None
        return cache

    def new_step(self) -> ReplayedStep:
        self._steps.add(step := ReplayedStep())
        return step

    def drop_recordings(self, *, lasting: bool = True) -> None:
        """Before weights move, because a recording holds on to them. The `lasting` one is the kept cache's."""
        kept = None if lasting or self.cache is None or self.cache.steps is None else self.cache.steps.replayed
        for step in self._steps:
            if step is not kept:
                step.forget()
