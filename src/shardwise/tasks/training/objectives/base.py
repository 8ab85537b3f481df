"""Defines an objective's interface, and the resources that a run offers to it."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise.data.dataset import Dataset
from shardwise.data.mixing import Mixture
from shardwise.machine.group import Group
from shardwise.options.training import TrainOptions
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.examples import Example, Question
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.rewards import Answer, Rewards


class Sample(NamedTuple):
    tokens: Sequence[int]
    text: str
    decoder_start: int | None = None
    """The token from which an encoder-decoder model wrote it."""
    message: Mapping[str, Any] | None = None
    """A chat's reply is also given as a message, with its reasoning and tool calls apart."""

    def answering(self, question: Question) -> Answer:
        return question.row, [self.message] if self.message else self.text, self.tokens


Sampler = Callable[[Sequence[Question], Sequence[int]], list[list[Sample]]]
"""Takes prompts and their seeds, and returns a group of completions for each."""


@dataclass(frozen=True)
class Resources:
    """The plan has room for a frozen model and for sampling only if the objective's `Needs` ask for them."""

    options: TrainOptions
    mixture: Mixture
    held_out: Sequence[Dataset]
    steps: range
    """The steps that are left to take."""
    group: Group
    encoder_decoder: bool
    share: bool
    """Whether sequences may share the pass over a common prefix, which dropout forbids."""
    loss: Callable[..., Any] | None
    rewards: Rewards
    metrics: Rewards
    frozen: Callable[[], AbstractContextManager[Runner]]
    """Holds the teacher or the reference in memory for a block."""
    sampler: Callable[..., Sampler]
    """Makes a sampler, which may be `greedy`. It decodes with the trained weights as they are at each call."""
    cleanup: ExitStack
    """It is closed when the run ends."""

    def held_out_batches(self, size: int) -> Iterator[tuple[Dataset, range]]:
        for source in self.held_out:
            every = range(len(source.examples))
            yield from ((source, every[start : start + size]) for start in every[::size])


@dataclass(frozen=True)
class Outcome:
    """Holds one example's loss and metrics."""

    loss: float
    weight: int
    """A mean loss is the sum of the losses over the sum of the weights."""
    tokens: int
    metrics: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Each metric is reported as the mean of all the values that the examples have for it."""
    shown: Mapping[str, Any] | None = None
    """The run folder keeps these completions."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Each count is reported as its sum over the examples."""


@dataclass(frozen=True)
class StepBatch:
    """Holds a rank's part of a step."""

    sequences: Sequence[Example]
    normalizer: int
    """Summed over the ranks, it divides the step's loss."""
    outcomes: Callable[[Sequence[float]], list[Outcome]]
    """Turns the sequences' scores into the examples' outcomes."""
    criterion: Criterion = CROSS_ENTROPY


class Objective(ABC):
    """Every process calls each method, even one that has no examples."""

    def __init__(self, run: Resources) -> None:
        """It is made once the run is planned, and before the trained model's weights are read."""
        self.run = run

    @abstractmethod
    def prepare_batch(self, examples: Sequence[Example], seeds: Sequence[int]) -> StepBatch:
        """Each example has a seed, which does not depend on the number of processes."""

    def held_out(self, runner: Runner, examples: Sequence[Example], seeds: Sequence[int]) -> list[Outcome]:
        prepared = self.prepare_batch(examples, seeds)
        return prepared.outcomes(scores_of(runner, prepared.sequences, prepared.criterion))


def scores_of(runner: Runner, sequences: Sequence[Example], criterion: Criterion) -> list[float]:
    found = sorted((at, sum(scores)) for at, (scores, _) in runner.scored(sequences, criterion))
    criterion.check()
    return [score for _, score in found]


class Totals:
    def __init__(self, outcomes: Iterable[Outcome] = ()) -> None:
        self._sums, self._weights = defaultdict[str, float](float), defaultdict[str, float](float)
        self._counts, self.tokens = Counter[str](), 0
        for outcome in outcomes:
            self.add(outcome)

    def add(self, outcome: Outcome, times: float = 1) -> None:
        """In the means, the example counts as if it had occurred this many `times`."""
        parts = {name: (sum(values), len(values)) for name, values in outcome.metrics.items()}
        for name, (total, weight) in {"loss": (outcome.loss, outcome.weight), **parts}.items():
            self._sums[name] += times * total
            self._weights[name] += times * weight
        self._counts.update(outcome.counts)
        self.tokens += outcome.tokens

    @property
    def metrics(self) -> dict[str, float]:
        """Returns the means and the counts. A mean of nothing is left out."""
        return {name: self._sums[name] / weight for name, weight in self._weights.items() if weight} | self._counts
