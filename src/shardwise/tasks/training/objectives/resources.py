"""What a run offers to its objective, which sets up the parts that it needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwise.data.dataset import Dataset
from shardwise.data.mixing import Mixture
from shardwise.machine.group import Group
from shardwise.options.training import TrainOptions
from shardwise.runtime.examples import Question
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.rewards import Rewards


class Sample(NamedTuple):
    tokens: Sequence[int]
    text: str
    decoder_start: int | None = None
    """The token from which an encoder-decoder model wrote it."""
    message: Mapping[str, Any] | None = None
    """A chat's reply is also given as a message, with its reasoning and tool calls apart."""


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
    rewards: Rewards
    frozen: Callable[[], AbstractContextManager[Runner]]
    """Holds the teacher or the reference in memory for a block."""
    sampler: Callable[[], Sampler]
    """Makes a sampler, which decodes with the trained weights as they are at each call."""
    cleanup: ExitStack
    """It is closed when the run ends."""

    def held_out_batches(self, size: int) -> Iterator[tuple[Dataset, range]]:
        for source in self.held_out:
            every = range(len(source.examples))
            yield from ((source, every[start : start + size]) for start in every[::size])
