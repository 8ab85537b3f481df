"""Supervised fine-tuning: the cross-entropy of the replies."""

from collections.abc import Sequence

from shardwise.runtime.examples import Example
from shardwise.tasks.training.objectives.base import Objective, StepBatch, batch_by_token


class Sft(Objective):
    def prepare_batch(self, examples: Sequence[Example], seeds: Sequence[int]) -> StepBatch:
        return batch_by_token(examples, self.run.encoder_decoder)
