"""What the training loop needs from a layout, and what it remembers from step to step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.runner import Runner
from shardwise.weights.sources import TensorSource


class Trainer(Protocol):
    balance: float
    runner: Runner

    def step(
        self, examples: Sequence[Example], divisor: int, learning_rate: float, criterion: Criterion
    ) -> tuple[list[float], float]: ...

    def seeded(self, seed: int) -> AbstractContextManager[None]: ...

    def exact_loss(self, example: Example) -> float: ...

    def weights(self) -> Mapping[str, TensorSource]: ...

    def state(self) -> Mapping[str, TensorSource]: ...

    def own_rows(self) -> tuple[Mapping[str, TensorSource], Mapping[str, TensorSource]] | None: ...

    def while_gathering(self, write: Callable[[], str | None]) -> str | None: ...


@dataclass(frozen=True)
class TrainerState:
    """The place in the data, the learning rate and the random numbers all follow from the step."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    lowest_loss: float | None = None
    """Early stopping counts the evaluations since the lowest loss."""
    evaluations_since: int = 0
    evaluation_due: bool = False
    """Whether the step's evaluation is still to come, as when a callback or a reward has stopped the run."""
