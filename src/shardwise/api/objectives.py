"""Gives each objective what it needs besides the trainer: a teacher, a reference or a sampler, and room for them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from transformers import GenerationConfig

from shardwise.api.data import TrainingData
from shardwise.api.frozen import Frozen, frozen_spec
from shardwise.compat import Tokenizer
from shardwise.data.vocabulary import Vocabulary
from shardwise.errors import ShardwiseError
from shardwise.layouts.training.base import Trainer
from shardwise.machine.group import Group
from shardwise.model.identity import ModelIdentity, adapter_identity, model_identity
from shardwise.model.languages import has_language_codes
from shardwise.model.spec import ModelSpec
from shardwise.options.generation import GenerationOptions
from shardwise.options.training import TrainOptions
from shardwise.planning.beside import JointPlan
from shardwise.planning.planner import Planner
from shardwise.planning.workloads.training import Training
from shardwise.runtime.limits import BatchLimit
from shardwise.runtime.root import Root
from shardwise.tasks.generation.completions import Generator
from shardwise.tasks.generation.requests import Job
from shardwise.tasks.generation.scheduler import Tally
from shardwise.tasks.generation.settings import Settings
from shardwise.tasks.training.held_out import held_out_batches
from shardwise.tasks.training.objectives.base import Objective
from shardwise.tasks.training.objectives.distill import Distill
from shardwise.tasks.training.objectives.dpo import Dpo
from shardwise.tasks.training.objectives.grpo import Grpo, Sample
from shardwise.tasks.training.objectives.reference import ReferenceScores
from shardwise.tasks.training.objectives.rewards import Rewards
from shardwise.tasks.training.objectives.sft import Sft
from shardwise.tasks.training.tuning import Tuning, Weights


@dataclass(frozen=True)
class Steps:
    done: int
    total: int


class Helpers:
    """In order: made, `assemble`, `plan`, `loaded`, `objective`."""

    def __init__(
        self, options: TrainOptions, tuning: Tuning, vocabulary: Vocabulary, data: TrainingData, dry_run: bool
    ) -> None:
        self._options, self._tuning, self._data, self._tokenizer = options, tuning, data, vocabulary.tokenizer
        self._rewards = Rewards(options.reward_funcs)
        self._spec: ModelSpec | None = None
        self.frozen: Frozen | None = None
        opened = partial(frozen_spec, vocabulary=vocabulary, options=options, dry_run=dry_run)
        if options.objective == "distill":
            self._spec = opened(options.teacher_model, "--teacher-model")
        elif options.objective == "dpo" or (options.objective == "grpo" and options.beta):
            self._spec = tuning.initial if options.ref_model is None else opened(options.ref_model, "--ref-model")

    def identify(self) -> tuple[ModelIdentity | None, Weights]:
        """The identity and the tensors of the teacher, or of what the reference has beyond the base."""
        if self._spec is None:
            return None, {}
        if self._options.objective != "distill" and self._options.ref_model is None:
            return adapter_identity(self._tuning.first_adapter), self._tuning.first_adapter
        return model_identity(self._spec, None), self._spec.sources

    def assemble(self, student: Root, work: Training) -> None:
        self._student, self._work = student, work
        self.frozen = Frozen(self._spec, student, work.length) if self._spec else None
        if self.frozen and self._options.objective == "distill" and not self.frozen.root.fast.head:
            raise ShardwiseError(
                f"The logits of {self.frozen.spec.name} do not come from one linear layer, so they cannot be made a "
                "chunk at a time.\nChoose another --teacher-model."
            )

    def plan(self, joint: JointPlan, planner: Planner | None, longest_input: int) -> None:
        """`planner` is the frozen model's."""
        steps = min(self._work.steps, self._data.mixture.steps_in_epoch)
        joint.add_objective(self._options, planner, longest_input, steps)
        self._frozen_plan, self._sampling = joint.frozen, joint.sampling

    @contextmanager
    def loaded(self, steps: Steps, group: Group) -> Iterator[None]:
        """Before the trainer, so that DPO's reference has the whole budget to itself."""
        with ExitStack() as stack:
            self._runner = None
            if self.frozen and self._frozen_plan:
                stack.callback(self.frozen.release)
                self._runner = self.frozen.runner(self._frozen_plan)
            if self.frozen and self._runner and self._options.objective == "dpo":
                self._scores = stack.enter_context(closing(ReferenceScores()))
                mixture, held_out = (
                    self._data.mixture,
                    list(held_out_batches(self._data.held_out, self._options.batch_size)),
                )
                once = not mixture.weights
                needed = range(
                    steps.done * (once and steps.total <= mixture.steps_in_epoch),
                    min(steps.total, mixture.steps_in_epoch) if once else steps.total,
                )
                batches = chain(
                    ([source.examples[at] for at in places] for source, places in held_out),
                    ([example for _, example in mixture.batch(step)] for step in needed),
                )
                self._scores.score(self._runner, batches, len(held_out) + len(needed), group)
                self.frozen.release()
            yield

    def objective(self, trainer: Trainer, group: Group) -> Objective:
        options, student, share = self._options, self._student, not self._tuning.has_dropout
        encoder_decoder = student.structure.is_encoder_decoder
        if options.objective == "dpo":
            return Dpo(self._scores, options.beta or 0.1, options.loss_type, encoder_decoder, share)
        if self._sampling:
            settings = _sampling_settings(self._tuning.generation_config, options, student, self._tokenizer)
            sample = partial(_sample, trainer, self._sampling.settings.limit, self._tokenizer, settings)
            return Grpo(
                sample,
                self._rewards,
                self._runner,
                options.beta or 0,
                options.temperature,
                encoder_decoder,
                share,
                group,
            )
        return Distill(self._runner) if self._runner else Sft(encoder_decoder)


def _sampling_settings(own: GenerationConfig, options: TrainOptions, root: Root, tokenizer: Tokenizer) -> Settings:
    """Only the model's special tokens carry over, so that samples come from the distribution that is trained."""
    tokens = {name: getattr(own, name) for name in ("bos_token_id", "eos_token_id", "decoder_start_token_id")}
    if has_language_codes(tokenizer):
        tokens["forced_bos_token_id"] = own.forced_bos_token_id
    how = GenerationOptions(
        do_sample=True,
        top_k=0,
        temperature=options.temperature,
        seed=options.seed,
        max_new_tokens=options.max_completion_length,
        num_return_sequences=options.num_generations,
    )
    settings = Settings(GenerationConfig(**tokens), how, root.model, root.structure)
    settings.samples_as_torch = False
    return settings


def _sample(
    trainer: Trainer,
    limit: BatchLimit,
    tokenizer: Tokenizer,
    settings: Settings,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
) -> list[list[Sample]]:
    jobs = (
        Job(at, settings.request(prompt), seed) for at, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
    )
    with trainer.sampler(limit) as runner:
        found = dict(chain.from_iterable(Generator(runner, tokenizer, settings, Tally(), None).complete(jobs)))
    return [
        [Sample(each.token_ids, each.text, settings.decoder_start) for each in found[at]] for at in range(len(prompts))
    ]
