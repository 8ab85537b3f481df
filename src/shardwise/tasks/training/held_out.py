"""An objective's loss and metrics on held-out data, during training."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from shardwise.data.dataset import Dataset
from shardwise.data.mixing import Mixture, shuffled
from shardwise.errors import some_of
from shardwise.progress import progress
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.base import Objective, Totals

logger = logging.getLogger(__name__)

_TOKENS_AT_HAND = 1 << 16  # on each process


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


def evaluation(objective: Objective, runner: Runner) -> Callable[[], dict[str, float]]:
    """Returns the function that evaluates."""
    run = objective.run
    if run.options.samples or run.options.needs.frozen == "teacher":
        size = min(run.options.batch_size, run.mixture.size)  # the plan has room for one step's samples or states
    else:
        size = run.group.size * max(_TOKENS_AT_HAND // max(source.examples.longest for source in run.held_out), 1)
    return partial(_metrics, objective, runner, size, mix_of(run.held_out, run.mixture))


def _metrics(objective: Objective, runner: Runner, size: int, mix: dict[str, float]) -> dict[str, float]:
    """Every evaluation uses the same seeds."""
    sources, seed, group = objective.run.held_out, objective.run.options.seed, objective.run.group
    overall, each = Totals(), {source.name: Totals() for source in sources}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source, places in objective.run.held_out_batches(size):
            mine = list(group.share(places))
            before = sum(len(other.examples) for other in sources[: list(each).index(source.name)])
            seeds = [shuffled(before + at, 2**62, (seed, "held out")) for at in mine]
            outcomes = objective.held_out(runner, [source.examples[at] for at in mine], seeds)
            for outcome in chain.from_iterable(group.all_gather(outcomes)):
                overall.add(outcome, mix.get(source.name, 1))
                each[source.name].add(outcome)
            advance(len(places), source.name)
    losses = {f"{name}_loss": totals.metrics["loss"] for name, totals in each.items() if "loss" in totals.metrics}
    found = overall.metrics | losses
    return {f"eval_{name}": value for name, value in found.items()}
