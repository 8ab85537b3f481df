"""An objective's loss and metrics on held-out data, during training."""

from collections.abc import Iterator, Sequence
from itertools import chain

from shardwise.data.dataset import Dataset
from shardwise.data.mixing import shuffled
from shardwise.group import Group
from shardwise.progress import progress
from shardwise.runtime.runner import Runner
from shardwise.training.objectives.base import Objective, Totals


def held_out_batches(sources: Sequence[Dataset], size: int) -> Iterator[tuple[Dataset, range]]:
    for source in sources:
        every = range(len(source.examples))
        yield from ((source, every[start : start + size]) for start in every[::size])


def held_out_metrics(
    objective: Objective, runner: Runner, sources: Sequence[Dataset], size: int, seed: int, group: Group
) -> dict[str, float]:
    """`size` examples are at hand at once, over all processes. Every evaluation uses the same seeds."""
    overall, each = Totals(), {source.name: Totals() for source in sources}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source, places in held_out_batches(sources, size):
            mine = list(group.share(places))
            seeds = [shuffled(at, 2**62, (seed, "held out")) for at in mine]
            for outcome in chain.from_iterable(
                group.gather(objective.held_out(runner, [source.examples[at] for at in mine], seeds))
            ):
                overall.add(outcome)
                each[source.name].add(outcome)
            advance(len(places), source.name)
    found = {"loss": overall.loss, **overall.metrics} | {f"{name}_loss": totals.loss for name, totals in each.items()}
    return {f"eval_{name}": value for name, value in found.items()}
