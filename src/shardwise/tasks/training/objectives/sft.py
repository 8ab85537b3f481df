"""Supervised fine-tuning: the cross-entropy of the replies, or the user's own loss in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwise.machine.user_code import UserCodeFailed, name_of, raise_on_all, tensor_from, user_code
from shardwise.runtime.criterion import CROSS_ENTROPY, Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.tasks.training.objectives.base import Objective, Outcome, StepBatch

_PIECES = 32  # of a chunk of logits, so that eight copies of a piece fit in the forecast's spare quarter of a chunk


class Sft(Objective):
    """Its loss is a mean over the supervised tokens."""

    def prepare_batch(self, examples: Sequence[Example], seeds: Sequence[int]) -> StepBatch:
        counts = [example.targets(self.run.encoder_decoder) for example in examples]

        def outcomes(scores: Sequence[float]) -> list[Outcome]:
            return [Outcome(-score, count, count) for score, count in zip(scores, counts, strict=True)]

        return StepBatch(examples, sum(counts), outcomes, self._criterion(examples))

    def _criterion(self, examples: Sequence[Example]) -> Criterion:
        if self.run.loss is None:
            return CROSS_ENTROPY
        loss = _OwnLoss(self.run.loss)
        return Criterion(lambda _: loss, check=lambda: raise_on_all(loss.failure, self.run.group))


@dataclass
class _OwnLoss(TokenLoss):
    function: Callable[[Tensor, Tensor], Tensor]
    failure: UserCodeFailed | None = None
    """It is raised only after the passes, in whose exchanges the other processes would wait for this one."""

    def prepare(self, logprobs: Callable[[], Tensor]) -> None:
        self._learns = torch.is_grad_enabled()

    def differentiate(self, logits: Tensor, labels: Tensor, chunk: slice) -> Tensor:
        if self.failure is None and logits.amax().isfinite():  # NaN logits are the model's fault, and show as usual
            try:
                return self._scores(logits, labels)
            except UserCodeFailed as error:
                self.failure = error
                logits.zero_()
        return super().differentiate(logits, labels, chunk)

    def _scores(self, logits: Tensor, labels: Tensor) -> Tensor:
        what, losses = f"the loss {name_of(self.function)}", []
        with user_code(what), torch.set_grad_enabled(self._learns):
            for piece, own in zip(logits.chunk(_PIECES), labels.chunk(_PIECES), strict=True):
                leaf = piece.detach().requires_grad_(self._learns)
                loss = tensor_from(what, own.shape, partial(self.function, leaf.clone(), own.clone()))
                if self._learns:
                    piece.detach().copy_(torch.autograd.grad(loss.sum(), leaf)[0])
                losses.append(loss.detach())
        scores = -torch.cat(losses).to(logits)
        if not (scores.sum() + (logits.sum() if self._learns else 0)).isfinite():
            raise UserCodeFailed(f"{what} or its gradient is not finite.")
        return scores
