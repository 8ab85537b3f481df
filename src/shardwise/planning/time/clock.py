"""A plan's time. Nothing is measured until it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from shardwise.planning.time.passes import Seconds, total


@dataclass(frozen=True)
class Clock:
    once: Callable[[], Seconds]
    tokens: float
    """In all steps and processes. For generation, the new ones."""
    each_step: Callable[[], Seconds] = dict
    steps: int = 0
    may_stop_early: bool = False
    estimate: bool = False
    """Whether the rates are another machine's published ones."""
    advice: Callable[[], str | None] = lambda: None

    @cached_property
    def step_seconds(self) -> float:
        return sum(self.each_step().values())

    @cached_property
    def _parts(self) -> Seconds:
        return total(self.once(), total(self.each_step(), times=self.steps))

    @property
    def seconds(self) -> float:
        return sum(self._parts.values())

    @property
    def bound(self) -> str:
        return max(self._parts, key=self._parts.__getitem__, default="arithmetic")

    def with_each_step(self, other: "Clock") -> "Clock":
        return replace(
            self, each_step=lambda: total(self.each_step(), other._parts), may_stop_early=other.may_stop_early
        )

    def after(self, other: "Clock", times: float) -> "Clock":
        return replace(self, once=lambda: total(self.once(), total(other._parts, times=times)))
