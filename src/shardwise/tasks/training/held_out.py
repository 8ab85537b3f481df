"""An objective's loss and metrics on held-out data, during training."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from shardwise.data.dataset import Dataset
from shardwise.data.mixing import Mixture, shuffled
from shardwise.errors import some_of
from shardwise.machine.group import Group
from shardwise.progress import progress
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.base import Objective, Totals

logger = logging.getLogger(__name__)


def mix_of(held_out: Sequence[Dataset], mixture: Mixture) -> dict[str, float]:
    """Says by a source's name how many times each of its examples counts, for evaluation to follow --data-weights.

    A held-out source stands for the training source of its name, or else for the one in its place if there are as
    many of each. Those sources divide their examples' total count by the weights. The examples of others count once.
    """
    if not mixture.weights or len(held_out) < 2:
        return {}
    names = [source.name for source in mixture.sources]
    moved = [source.name for source, name in zip(held_out, names, strict=False) if source.name != name]
    if len(held_out) == len(names) and moved and not any(name in names for name in moved):
        logger.info("eval_loss weighs the sources of --eval-data by --data-weights, in their order.")
        names = [source.name for source in held_out]
    weights = dict(zip(names, mixture.weights, strict=True))
    sizes = {source.name: len(source.examples) for source in held_out if source.name in weights}
    if others := [source.name for source in held_out if source.name not in weights]:
        logger.info(
            "--data-weights has no weight for %s, so eval_loss counts each example there once.", some_of(others)
        )
    total = sum(weights[name] for name in sizes)
    return {name: weights[name] / total * sum(sizes.values()) / size for name, size in sizes.items()}


def held_out_batches(sources: Sequence[Dataset], size: int) -> Iterator[tuple[Dataset, range]]:
    for source in sources:
        every = range(len(source.examples))
        yield from ((source, every[start : start + size]) for start in every[::size])


def held_out_metrics(
    objective: Objective,
    runner: Runner,
    sources: Sequence[Dataset],
    size: int,
    seed: int,
    group: Group,
    mix: Mapping[str, float],
) -> dict[str, float]:
    """`size` examples are at hand at once, over all processes. Every evaluation uses the same seeds."""
    overall, each = Totals(), {source.name: Totals() for source in sources}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source, places in held_out_batches(sources, size):
            mine = list(group.share(places))
            before = sum(len(other.examples) for other in sources[: list(each).index(source.name)])
            seeds = [shuffled(before + at, 2**62, (seed, "held out")) for at in mine]
            for outcome in chain.from_iterable(
                group.all_gather(objective.held_out(runner, [source.examples[at] for at in mine], seeds))
            ):
                overall.add(outcome, mix.get(source.name, 1))
                each[source.name].add(outcome)
            advance(len(places), source.name)
    losses = {f"{name}_loss": totals.metrics["loss"] for name, totals in each.items() if "loss" in totals.metrics}
    found = overall.metrics | losses
    return {f"eval_{name}": value for name, value in found.items()}
