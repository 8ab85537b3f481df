"""Group relative policy optimisation, with TRL's default loss: one update from each batch, averaged over its tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import cast

import torch
from torch import Tensor

from shardwise.runtime.criterion import Criterion
from shardwise.runtime.examples import Example, Question
from shardwise.runtime.layers.token_loss import TokenLoss
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.objectives.base import Objective, Outcome, Resources, Sample, StepBatch

logger = logging.getLogger(__name__)

_LEAST_SPREAD = 1e-4


class _Rollout:
    def __init__(self, question: Question, samples: Sequence[Sample], rewards: Sequence[float | None]) -> None:
        """A completion that no function scored has None as its reward."""
        self.question, self.samples, self.rewards = question, samples, rewards
        self.scores = [reward for reward in rewards if reward is not None]
        self.tokens = sum(len(sample.tokens) for sample in samples)

    @property
    def advantages(self) -> list[float]:
        """As in TRL, an unscored completion has no advantage, and no part in its group's mean and spread."""
        if len(self.scores) < 2:
            return [0.0] * len(self.rewards)
        mean, spread = fmean(self.scores), stdev(self.scores) + _LEAST_SPREAD
        return [0.0 if reward is None else (reward - mean) / spread for reward in self.rewards]

    def outcome(self, loss: float, weight: int) -> Outcome:
        scores = self.scores
        metrics = {
            "reward": scores,
            "reward_std": [stdev(scores)] if len(scores) > 1 else [],
            "completion_length": [self.tokens / len(self.samples)],
        }
        pairs = list(zip(self.rewards, (sample.text for sample in self.samples), strict=True))
        ranked = sorted(pair for pair in pairs if pair[0] is not None) or pairs
        best, worst = ({"completion": text, "reward": reward} for reward, text in (ranked[-1], ranked[0]))
        shown = {"prompt": self.question.row["prompts"], "best": best, "worst": worst}
        return Outcome(loss, weight, self.tokens, metrics, shown, {"unscored": len(self.rewards) - len(scores)})


class Grpo(Objective):
    def __init__(self, run: Resources) -> None:
        super().__init__(run)
        self.sample, self.beta, self.temperature = run.sampler(), run.options.beta or 0, run.options.temperature
        self.reference = run.cleanup.enter_context(run.frozen()) if self.beta else None
        """It is needed only for the KL term, whose weight is `beta`."""
        self._note_once = cache(logger.warning)

    def prepare_batch(self, examples: Sequence[Example], seeds: Sequence[int]) -> StepBatch:
        rollouts = self._rollouts(examples, seeds)
        every = [
            (number, rollout.question.answered(sample.tokens, sample.decoder_start), advantage)
            for number, rollout in enumerate(rollouts)
            for sample, advantage in zip(rollout.samples, rollout.advantages, strict=True)
        ]
        # A completion with no advantage has no gradient. One is kept, so that the optimizer still takes its step.
        taught = [each for each in every if each[2] or self.reference] or every[:1]
        if not self.run.group.any(any(advantage for _, _, advantage in every)):
            self._note_once("In this step no prompt's completions got different rewards, so it teaches nothing.")
        sequences = [sequence for _, sequence, _ in taught]
        advantages = [torch.full((each.targets(self.run.encoder_decoder),), value) for _, each, value in taught]
        tempered = Criterion(lambda _: _Tempered(self.temperature))
        scored = self.reference.scored(sequences, tempered) if self.reference else ()
        reference = {at: torch.tensor(logprobs, dtype=torch.float32) for at, (logprobs, _) in scored}

        def of_pass(indices: Sequence[int]) -> TokenLoss:
            anchor = torch.cat([reference[at] for at in indices]) if reference else None
            return _PolicyLoss(self.temperature, torch.cat([advantages[at] for at in indices]), anchor, self.beta)

        def outcomes(scores: Sequence[float]) -> list[Outcome]:
            losses = [0.0] * len(rollouts)
            for (number, _, _), score in zip(taught, scores, strict=True):
                losses[number] -= score
            return [rollout.outcome(loss, rollout.tokens) for rollout, loss in zip(rollouts, losses, strict=True)]

        weight = sum(rollout.tokens for rollout in rollouts)
        return StepBatch(sequences, weight, outcomes, Criterion(of_pass, share=self.run.share))

    def held_out(self, runner: Runner, examples: Sequence[Example], seeds: Sequence[int]) -> list[Outcome]:
        """The training loss says nothing about quality, so the loss here is minus the reward."""
        return [each.outcome(-sum(each.scores), len(each.scores)) for each in self._rollouts(examples, seeds)]

    def _rollouts(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[_Rollout]:
        questions = cast(Sequence[Question], examples)
        groups = self.sample(questions, seeds)
        answers = [each.answering(asked) for asked, samples in zip(questions, groups, strict=True) for each in samples]
        rewards = [
            None if all(score is None for score in scores) else sum(filter(None, scores), 0.0)
            for scores in self.run.rewards(answers, self.run.group)
        ]
        if self.run.group.any(None in rewards):
            self._note_once(
                "Every reward function gave None for a completion. Such completions are left out of their groups, "
                "and counted as `unscored` in metrics.jsonl."
            )
        left = iter(rewards)
        return [
            _Rollout(question, samples, [next(left) for _ in samples])
            for question, samples in zip(questions, groups, strict=True)
        ]


@dataclass(frozen=True)
class _Tempered(TokenLoss):
    temperature: float

    def differentiate(self, logits: Tensor, labels: Tensor, chunk: slice) -> Tensor:
        return super().differentiate(logits.div_(self.temperature), labels, chunk)


@dataclass(frozen=True)
class _PolicyLoss(_Tempered):
    advantages: Tensor
    reference: Tensor | None
    beta: float

    def differentiate(self, logits: Tensor, labels: Tensor, chunk: slice) -> Tensor:
        """A token's loss is the ratio of its probability to that in sampling, which is 1, times KL less advantage."""
        logprobs = super().differentiate(logits, labels, chunk)
        weights = scores = self.advantages[chunk].to(logprobs) + 0 * logprobs  # a NaN must show in the score
        if self.reference is not None:
            gap = self.reference[chunk].to(logprobs) - logprobs
            weights, scores = weights + self.beta * gap, scores - self.beta * (gap.expm1() - gap)
        logits *= weights[:, None] / self.temperature
        return scores
