"""Direct preference optimisation, with TRL's sigmoid, hinge and IPO losses."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch
from torch import Tensor

from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.tasks.training.objectives.base import Objective, Outcome, StepBatch
from shardwise.tasks.training.objectives.reference import ReferenceScores
from shardwise.tasks.training.objectives.resources import Resources

_TIE = 1e-3  # log-ratios this close differ by rounding, as they do before the first step


class Dpo(Objective):
    def __init__(self, run: Resources) -> None:
        """The reference scores every pair now, while it has the whole budget to itself."""
        super().__init__(run)
        self.beta, self.loss_type = run.options.beta or 0.1, run.options.loss_type
        self.reference = run.cleanup.enter_context(closing(ReferenceScores()))
        with run.frozen() as runner:
            self.reference.score(runner, run)

    def prepare_batch(self, examples: Sequence[Example], seeds: Sequence[int]) -> StepBatch:
        sequences = [side for pair in examples for side in pair.sequences]
        lengths = torch.tensor([each.targets(self.run.encoder_decoder) for each in sequences], dtype=torch.long)
        reference = torch.tensor([self.reference(pair) for pair in examples], dtype=torch.float64).flatten()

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
        return (
            (1 - self.beta * gap).relu()
            if self.loss_type == "hinge"
            else -torch.nn.functional.logsigmoid(self.beta * gap)
        )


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
