"""The loss on held-out data, in any of the training formats. Only supervised tokens count."""

from collections.abc import Callable, Sequence
from itertools import chain

from shardwise.data.dataset import Dataset
from shardwise.evaluation.likelihood import score_all
from shardwise.evaluation.perplexity import Perplexity
from shardwise.group import Group
from shardwise.progress import progress
from shardwise.runtime.runner import Runner

TOKENS_AT_HAND = 1 << 16


def dataset_losses(
    runner: Runner, sources: Sequence[Dataset], group: Group, each_example: Callable[[float, int], None] | None = None
) -> tuple[Perplexity, dict[str, Perplexity]]:
    """The perplexity over all sources, and that of each source. The examples are divided among the processes.

    `each_example` gets every example's log-probability and number of supervised tokens, in order, on every process.
    """
    totals = {}
    with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
        for source in sources:
            store, logprob = source.examples, 0.0
            size = group.size * max(TOKENS_AT_HAND // store.longest, 1)
            for start in range(0, len(store), size):
                mine = list(group.share(range(start, min(start + size, len(store)))))
                examples, rows = [store[index] for index in mine], []
                for at, score in score_all(runner, examples):
                    logprob += score.logprob
                    rows.append((mine[at], score.logprob, examples[at].targets(runner.structure.is_encoder_decoder)))
                    advance(group.size, source.name)
                if each_example is not None:
                    for _, own, tokens in sorted(chain.from_iterable(group.gather(rows))):
                        each_example(own, tokens)
            totals[source.name] = sum(group.gather(logprob))
    overall = Perplexity.of(sum(totals.values()), sum(source.examples.targets for source in sources))
    return overall, {source.name: Perplexity.of(totals[source.name], source.examples.targets) for source in sources}
