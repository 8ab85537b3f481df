"""Opens and checks everything that the options of a training run name."""

import logging
import os
from copy import deepcopy
from dataclasses import replace

from shardwise import migrations
from shardwise.api.data import example_builder_for, training_data
from shardwise.api.opening import open_model, open_related, with_languages
from shardwise.compat import Tokenizer, tower_names
from shardwise.data.example_builder import ExampleBuilder
from shardwise.data.readers.containers import files_of
from shardwise.data.tokenizing import added_around
from shardwise.errors import ShardwiseError
from shardwise.machine.user_code import functions_named
from shardwise.model.edits import dropout_rates
from shardwise.model.identity import ModelIdentity, adapter_identity, model_identity
from shardwise.model.languages import starting_from_target
from shardwise.model.lora.files import adapter_in
from shardwise.model.lora.starting import adapter_folder, check_base, going_on_from, with_base_of
from shardwise.model.spec import ModelSpec
from shardwise.model.tokenizer import load_tokenizer
from shardwise.options.base import names_of
from shardwise.options.model import QuantisationOptions
from shardwise.options.recipes import as_recipe
from shardwise.options.training import RECIPE_VERSION, TrainOptions
from shardwise.options.unused import unmet_in_training
from shardwise.tasks.training.metrics import import_trackers
from shardwise.tasks.training.objectives.rewards import Rewards
from shardwise.tasks.training.resuming import Identity, ResumeCheck
from shardwise.tasks.training.run_folder import RunFolder
from shardwise.tasks.training.tuning import Tuning, Weights

logger = logging.getLogger(__name__)


class TrainingSetup:
    """Checks the options, model and data. It loads no model, and leaves the output folder untouched."""

    def __init__(self, options: TrainOptions, tokenizer: Tokenizer | None, dry_run: bool, hardware: str | None) -> None:
        self.dry_run, self.hardware = dry_run, hardware
        self.folder = folder = RunFolder(options)
        folder.check_free()
        import_trackers(options)
        self.loss = None if options.loss is None else functions_named([options.loss], "--loss")[0]
        initial = adapter_folder(str(options.lora_init)) if options.lora_init else None
        first = adapter_in(initial, "Give --lora-init a PEFT adapter, such as RUN/adapter.") if initial else None
        if first:
            options = with_base_of(first, options)
        resumes = folder.checkpoints.exists() or options.resume_from_checkpoint  # that compares the base's weights
        tokenizer = deepcopy(tokenizer)  # a template may add tokens, and the caller's own stays as it is
        opened = open_model(options.model, options, tokenizer, dry_run=dry_run and not resumes, for_adapter=initial)
        options = options.filled(**{name: getattr(opened.quantisation, name) for name in names_of(QuantisationOptions)})
        others = (options.tokenizer, options.lora_init, options.teacher_model, options.ref_model)
        folder.check_inputs([*(each.name for each in opened.folders), *others, *options.data, *options.eval_data])
        known = len(opened.tokenizer)
        if initial and first:
            check_base(first, opened.spec, opened.folders)
            first, options = going_on_from(first, opened.spec, options)
            if initial.find("tokenizer_config.json") and tokenizer is None and not options.tokenizer:
                # It may have tokens and languages of its own.
                opened = with_languages(replace(opened, tokenizer=load_tokenizer(initial)), options)
        model = model_identity(opened.spec, opened.tokenizer)  # before a template adds tokens
        builder = example_builder_for(opened, options, options, folder.printed_time(), known)
        self.data = data = training_data(builder, options, folder.scratch)
        self.metrics = Rewards(options.metric, "--metric", data.questions)
        options = options.filled(metric_for_best_model=self._deciding(options))
        opened = replace(opened, spec=starting_from_target(opened.spec, opened.tokenizer))
        self.options, self.opened, self.tokenizer = options, opened, opened.tokenizer
        self.tuning = Tuning(opened.spec, opened.folders, builder.vocabulary, options, first)
        self.rewards = Rewards(options.reward_funcs, "--reward-funcs", [*data.mixture.sources, *data.held_out])
        self.frozen = self._open_frozen() if options.needs.frozen_at(options.beta) else None
        """Holds the teacher or the reference."""
        self.resume_check = self._resume_check(model, builder)
        if options.format_version < RECIPE_VERSION:
            self._note_corrected_defaults()

    def _deciding(self, options: TrainOptions) -> str:
        """Returns the key of the figure that makes an evaluation better."""
        keys, name = ["eval_loss", *self.metrics.keys], options.metric_for_best_model.rpartition(":")[2]
        if twice := [key for key in keys if keys.count(key) > 1 or (options.samples and key == "eval_reward")]:
            raise ShardwiseError(f"Two figures would be called {twice[0]}. Rename a function of --metric.")
        if name not in keys and f"eval_{name}" not in keys:
            raise ShardwiseError(f"--metric-for-best-model cannot be {name}. Add it with --metric, or use loss.")
        return name if name in keys else f"eval_{name}"

    def _open_frozen(self) -> ModelSpec:
        options = self.options
        if options.frozen_model is None:
            return self.tuning.initial
        flag = "--teacher-model" if options.needs.frozen == "teacher" else "--ref-model"
        spec, tokenizer = open_related(options.frozen_model, flag, self.tokenizer, options, dry_run=self.dry_run)
        if len(tokenizer) < len(self.tokenizer):
            token = self.tokenizer.convert_ids_to_tokens(len(tokenizer))
            raise ShardwiseError(
                f"{spec.name} does not know the token {token}, which the model or its chat template has.\n"
                f"Give {flag} a model that does, or use a --chat-template that adds no tokens."
            )
        return spec

    def _resume_check(self, model: ModelIdentity, builder: ExampleBuilder) -> ResumeCheck:
        options, data, vocabulary = self.options, self.data, builder.vocabulary
        frozen_model = None
        frozen_sources: Weights = {}
        if self.frozen and options.frozen_model is not None:
            frozen_model, frozen_sources = model_identity(self.frozen, None), self.frozen.sources
        elif self.frozen:  # it is known by what it has beyond the base
            frozen_model, frozen_sources = adapter_identity(self.tuning.first_adapter), self.tuning.first_adapter
        identity = Identity(
            as_recipe(options),
            model,
            frozen_model,
            {source.name: source.examples.fingerprint for source in data.mixture.sources},
            [source.examples.fingerprint for source in data.held_out],
            len(vocabulary.tokenizer),
            {"time": vocabulary.printed_time},
        )
        named = [each for each in (*options.data, *options.eval_data) if isinstance(each, str | os.PathLike)]
        files = [file for each in named for file in files_of(each)]
        corrections = migrations.corrected_examples(
            identity.settings,
            files,
            encoder_decoder=builder.limits.encoder_decoder,
            start_token=bool(added_around(vocabulary.tokenizer)[0]),
        )
        ignored = {name for names, _, _ in unmet_in_training(options) for name in names}
        return ResumeCheck(identity, self.opened.spec.sources, frozen_sources, files, ignored, corrections)

    def _note_corrected_defaults(self) -> None:
        multimodal = bool(tower_names(self.opened.spec.skeleton()))
        rates = self.options.lora_dropout, self.options.dropout, *dropout_rates(self.opened.spec.config).values()
        others = migrations.corrected_training(
            self.resume_check.identity.settings,
            multimodal=multimodal,
            trains_rows=bool(self.tuning.scope.rows),
            dropout=self.tuning.has_dropout and any(rates),
        )
        if corrections := [*self.resume_check.corrections, *others]:
            logger.warning(
                "This recipe is from an earlier shardwise. These corrected defaults can make the run differ: %s.",
                "; ".join(corrections),
            )
