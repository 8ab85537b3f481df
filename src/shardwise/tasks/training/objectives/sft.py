"""Supervised fine-tuning: the cross-entropy of the replies."""

from collections.abc import Sequence

from shardwise.runtime.examples import Example
from shardwise.tasks.training.objectives.base import Lesson, Objective, lesson_by_token


class Sft(Objective):
    def lesson(self, examples: Sequence[Example], seeds: Sequence[int]) -> Lesson:
        return lesson_by_token(examples, self.run.encoder_decoder)
