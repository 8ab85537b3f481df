"""Distillation: the KL divergence from a teacher's distribution to the student's, at every supervised token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.tasks.training.objectives.base import Resources
from shardwise.tasks.training.objectives.sft import Sft

_ROWS = 16  # at a time, so that the logits' difference takes little memory


class Distill(Sft):
    def __init__(self, run: Resources) -> None:
        super().__init__(run)
        self.teacher = run.cleanup.enter_context(run.frozen())

    def _criterion(self, examples: Sequence[Example]) -> Criterion:
        """The teacher reads all the examples first, and only its last hidden states are kept, on the host."""
        encoder_decoder, states, heads = self.run.encoder_decoder, dict[int, Tensor](), []
        with torch.no_grad():
            for group in self.teacher.passes(examples):
                hidden, logits_of = self.teacher.head_inputs([examples[at] for at in group])
                if not hidden.isfinite().all():
                    raise self.teacher.non_finite([examples[at] for at in group])
                parts = hidden.cpu().split([examples[at].targets(encoder_decoder) for at in group])
                states |= zip(group, parts, strict=True)
                heads.append(logits_of)
        return Criterion(lambda indices: _Divergence(torch.cat([states[at] for at in indices]), heads[0]))


@dataclass(frozen=True)
class _Divergence(TokenLoss):
    """Either head may have spare rows past the tokenizer's. The teacher gives those no probability."""

    hidden: Tensor
    logits_of: Callable[[Tensor], Tensor]

    def differentiate(self, logits: Tensor, labels: Tensor, chunk: slice) -> Tensor:
        wanted = self.logits_of(self.hidden[chunk]).to(logits.device)[:, : logits.shape[1]]
        known = logits[:, : wanted.shape[1]]
        for each in (wanted, logits):
            each -= each.amax(1, keepdim=True)
        divergence, student_total = logits.new_empty(len(logits)), logits.new_empty(len(logits))
        for rows in (slice(first, first + _ROWS) for first in range(0, len(logits), _ROWS)):
            gap = wanted[rows] - known[rows]
            total, student_total[rows] = wanted[rows].exp_().sum(1), logits[rows].exp_().sum(1)
            wanted[rows] /= total[:, None]
            divergence[rows] = gap.mul_(wanted[rows]).sum(1) + (student_total[rows] / total).log()
        logits /= student_total[:, None]
        known -= wanted
        return -divergence
