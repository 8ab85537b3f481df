"""The loss on held-out data, in any of the training formats. Only supervised tokens count."""

from collections.abc import Sequence

from shardwise.data.dataset import Dataset
from shardwise.evaluation.likelihood import score_all
from shardwise.evaluation.perplexity import Perplexity
from shardwise.group import Group
from shardwise.progress import progress
from shardwise.runtime.runner import Runner

TOKENS_AT_HAND = 1 << 16


def dataset_losses(
    runner: Runner, sources: Sequence[Dataset], group: Group
) -> tuple[Perplexity, dict[str, Perplexity]]:
    """The perplexity over all sources, and that of each source. The examples are divided among the processes."""
    totals = {}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source in sources:
            store, logprob = source.examples, 0.0
            size = group.size * max(TOKENS_AT_HAND // store.longest, 1)
            for start in range(0, len(store), size):
                mine = group.share(range(start, min(start + size, len(store))))
                for _, score in score_all(runner, [store[index] for index in mine]):
                    logprob += score.logprob
                    advance(group.size, source.name)
            totals[source.name] = sum(group.gather(logprob))
    overall = Perplexity.of(sum(totals.values()), sum(source.examples.targets for source in sources))
    return overall, {source.name: Perplexity.of(totals[source.name], source.examples.targets) for source in sources}
