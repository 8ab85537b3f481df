"""What running a model needs to know about its layout."""

from weakref import WeakSet

import torch

from shardwise.replay.step import Recorder, ReplayedStep


class DeviceContext:
    """Only the layout or engine that made it changes it. A paused decoding reads it again at its next step."""

    def __init__(self, input_device: str | torch.device = "cpu", recorder: Recorder | None = None) -> None:
        self.input_device = torch.device(input_device)
        """Where inputs go, and where the model's code between its blocks computes."""
        self.recorder = recorder
        """None if this layout's decoding steps cannot be recorded."""
        self._steps = WeakSet[ReplayedStep]()

    def new_step(self) -> ReplayedStep:
        self._steps.add(step := ReplayedStep())
        return step

    def drop_recordings(self) -> None:
        """Before weights move, because a recording holds on to them."""
        for step in self._steps:
            step.forget()
