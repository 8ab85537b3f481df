"""Direct preference optimisation, with TRL's sigmoid, hinge and IPO losses."""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import chain

import torch
from torch import Tensor

from shardwise.progress import progress
from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.base import Objective, Outcome, Resources, StepBatch, scores_of

_TIE = 1e-3  # log-ratios this close differ by rounding, as they do before the first step
logger = logging.getLogger(__name__)


class Dpo(Objective):
    def __init__(self, run: Resources) -> None:
        """The reference scores every pair now, while it has the whole budget to itself."""
        super().__init__(run)
        self.beta, self.loss_type = run.options.beta or 0.1, run.options.loss_type
        # This is a temporary file, so that memory does not grow with the pairs.
        self._database = run.cleanup.enter_context(closing(sqlite3.connect("")))
        self._database.execute("CREATE TABLE scores (pair BLOB PRIMARY KEY, chosen REAL, rejected REAL) WITHOUT ROWID")
        with run.frozen() as runner:
            self._score_reference(runner)

    def _score_reference(self, runner: Runner) -> None:
        """A pair is scored with the first batch that has it, so a resumed run gets the same bits."""
        started, tokens, group, (batches, count) = time.perf_counter(), 0, self.run.group, _batches(self.run)
        with progress("Scoring the reference", count) as advance:
            for batch in batches:
                new = [pair for pair in batch if self._reference(pair) is None]
                mine = list(group.share(new))
                scores = scores_of(runner, [side for pair in mine for side in pair.sequences], Criterion(together=2))
                rows = [(_digest(pair), *scores[2 * at : 2 * at + 2]) for at, pair in enumerate(mine)]
                for part in group.all_gather(rows):
                    self._database.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?, ?)", part)
                tokens += sum(pair.length(self.run.encoder_decoder) for pair in new)
                advance(1, "")
        logger.info("The reference scored %s tokens in %.2f s.", f"{tokens:,}", time.perf_counter() - started)

    def _reference(self, pair: Example) -> object:
        """Returns the reference's scores of the chosen and the rejected reply, or None if it has yet to see them."""
        return self._database.execute("SELECT chosen, rejected FROM scores WHERE pair = ?", [_digest(pair)]).fetchone()

    def prepare_batch(self, examples: Sequence[Example], seeds: Sequence[int]) -> StepBatch:
        sequences = [side for pair in examples for side in pair.sequences]
        lengths = torch.tensor([each.targets(self.run.encoder_decoder) for each in sequences], dtype=torch.long)
        reference = torch.tensor([self._reference(pair) for pair in examples], dtype=torch.float64).flatten()

        def of_pass(indices: Sequence[int]) -> TokenLoss:
            at = list(indices)
            return _PairLoss(lengths[at], lambda logprobs: self._losses(logprobs - reference[at], lengths[at]).sum())

        def outcomes(scores: Sequence[float]) -> list[Outcome]:
            ratios = torch.tensor(scores, dtype=torch.float64) - reference
            margins, tokens = self.beta * (ratios[::2] - ratios[1::2]), lengths[::2] + lengths[1::2]
            rows = zip(self._losses(ratios, lengths).tolist(), tokens.tolist(), margins.tolist(), strict=True)
            return [
                Outcome(loss, 1, count, {"reward_accuracy": [margin > self.beta * _TIE], "reward_margin": [margin]})
                for loss, count, margin in rows
            ]

        return StepBatch(sequences, len(examples), outcomes, Criterion(of_pass, together=2, share=self.run.share))

    def _losses(self, ratios: Tensor, lengths: Tensor) -> Tensor:
        """Returns each pair's loss, from the log-ratios of policy to reference. Chosen and rejected alternate."""
        ratios = ratios / lengths if self.loss_type == "ipo" else ratios
        gap = ratios[::2] - ratios[1::2]
        if self.loss_type == "ipo":
            return (gap - 1 / (2 * self.beta)).square()
        if self.loss_type == "hinge":
            return (1 - self.beta * gap).relu()
        return -torch.nn.functional.logsigmoid(self.beta * gap)


class _PairLoss(TokenLoss):
    """The cross-entropy, with a weight for each reply that follows from both replies' log-probabilities."""

    def __init__(self, lengths: Tensor, loss: Callable[[Tensor], Tensor]) -> None:
        self._owners, self._loss = torch.repeat_interleave(lengths), loss
        self._sums = torch.zeros(len(lengths), dtype=torch.float64)

    def prepare(self, logprobs: Callable[[], Tensor]) -> None:
        self._weights = None
        if torch.is_grad_enabled():
            found = logprobs()
            sums = self._sums.index_add(0, self._owners, found.cpu().double()).requires_grad_()
            (slopes,) = torch.autograd.grad(self._loss(sums), sums)
            self._weights = -slopes[self._owners, None].to(found)

    def differentiate(self, logits: Tensor, labels: Tensor, chunk: slice) -> Tensor:
        logprobs = super().differentiate(logits, labels, chunk)
        if self._weights is not None:
            logits *= self._weights[chunk]
        return logprobs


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
