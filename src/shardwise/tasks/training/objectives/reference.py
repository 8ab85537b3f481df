"""The reference model's scores of preference pairs. They are found before training, so it need not stay in memory."""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Iterable, Sequence
from itertools import chain

from shardwise.progress import progress
from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.base import scores_of
from shardwise.tasks.training.objectives.resources import Resources

logger = logging.getLogger(__name__)


class ReferenceScores:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file, so that memory does not grow with the pairs
        self._database.execute("CREATE TABLE scores (pair BLOB PRIMARY KEY, chosen REAL, rejected REAL) WITHOUT ROWID")

    def __call__(self, pair: Example) -> tuple[float, float]:
        chosen, rejected = self._row(_digest(pair)) or ()
        return chosen, rejected

    def _row(self, digest: bytes) -> tuple[float, ...] | None:
        query = "SELECT chosen, rejected FROM scores WHERE pair = ?"
        row: tuple[float, ...] | None = self._database.execute(query, [digest]).fetchone()
        return row

    def score(self, runner: Runner, run: Resources) -> None:
        """A pair is scored with the first batch that has it, so a resumed run gets the same bits."""
        started, tokens, group, (batches, count) = time.perf_counter(), 0, run.group, _batches(run)
        with progress("Scoring the reference", count) as advance:
            for batch in batches:
                new = [(digest, pair) for pair in batch if self._row(digest := _digest(pair)) is None]
                mine = list(group.share(new))
                scores = scores_of(runner, [side for _, pair in mine for side in pair.sequences], Criterion(together=2))
                rows = [(digest, *scores[2 * at : 2 * at + 2]) for at, (digest, _) in enumerate(mine)]
                for part in group.all_gather(rows):
                    self._database.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?, ?)", part)
                tokens += sum(pair.length(runner.structure.is_encoder_decoder) for _, pair in new)
                advance(1, "")
        logger.info("The reference scored %s tokens in %.2f s.", f"{tokens:,}", time.perf_counter() - started)

    def close(self) -> None:
        self._database.close()


def _batches(run: Resources) -> tuple[Iterable[Sequence[Example]], int]:
    """Returns batches that hold every pair that the run has yet to see, and their number."""
    mixture, steps = run.mixture, range(run.steps.stop)
    if not mixture.weights:  # the first epoch has every pair
        steps = run.steps if len(steps) <= mixture.steps_in_epoch else range(mixture.steps_in_epoch)
    held_out = list(run.held_out_batches(run.options.batch_size))
    batches = chain(
        ([source.examples[at] for at in places] for source, places in held_out),
        ([example for _, example in mixture.batch(step)] for step in steps),
    )
    return batches, len(held_out) + len(steps)


def _digest(pair: Example) -> bytes:
    return hashlib.blake2b(repr(pair).encode(), digest_size=16).digest()
