"""The loss on held-out data, in any of the training formats. Only supervised tokens count."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from shardwise.data.dataset import Dataset
from shardwise.machine.group import Group, in_order
from shardwise.progress import progress
from shardwise.runtime.runner import Runner
from shardwise.tasks.evaluation.likelihood import score_all
from shardwise.tasks.evaluation.perplexity import Perplexity

TOKENS_AT_HAND = 1 << 16


def dataset_losses(
    runner: Runner, sources: Sequence[Dataset], group: Group, each_example: Callable[[float, int], None] | None = None
) -> tuple[Perplexity, dict[str, Perplexity]]:
    """Returns the perplexity over all sources, and that of each source. The examples are divided among the processes.

    `each_example` gets every example's log-probability and number of supervised tokens, in order, on every process.
    """
    totals = {}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source in sources:
            totals[source.name] = 0.0
            for logprob, tokens in in_order(group.pooled(_own_scores(runner, source, group), lead=TOKENS_AT_HAND)):
                totals[source.name] += logprob
                advance(1, source.name)
                if each_example is not None:
                    each_example(logprob, tokens)
    overall = Perplexity.of(sum(totals.values()), sum(source.examples.targets for source in sources))
    return overall, {source.name: Perplexity.of(totals[source.name], source.examples.targets) for source in sources}


def _own_scores(runner: Runner, source: Dataset, group: Group) -> Iterator[list[tuple[int, tuple[float, int]]]]:
    """Yields the index, log-probability and number of supervised tokens of each of this process's examples."""
    store = source.examples
    mine = group.share(range(len(store)))
    while indices := list(islice(mine, max(TOKENS_AT_HAND // store.longest, 1))):
        examples = [store[index] for index in indices]
        for at, score in score_all(runner, examples):
            yield [(indices[at], (score.logprob, examples[at].targets(runner.structure.is_encoder_decoder)))]
