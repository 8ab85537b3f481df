"""`train`: from options to a finished run."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise import __version__, migrations
from shardwise.api.data import TrainingData, example_builder_for, training_data
from shardwise.api.frozen import frozen_spec, identify
from shardwise.api.merging import report_merge
from shardwise.api.opening import Opened, open_model, with_languages
from shardwise.api.read_back import saved_check
from shardwise.api.reporting.model_card import write_cards
from shardwise.api.reporting.report import Report
from shardwise.api.reporting.summary import RunSummary
from shardwise.api.sampling import sampler
from shardwise.api.train_plan import model_to_train, plan_training
from shardwise.compat import Tokenizer, tower_names
from shardwise.data.example_builder import ExampleBuilder
from shardwise.data.readers.containers import files_of
from shardwise.data.tokens import added_around
from shardwise.errors import ShardwiseError
from shardwise.formats.checkpoint import Checkpoint
from shardwise.layouts.training.build import open_trainer
from shardwise.machine.allocator import release_memory
from shardwise.machine.devices import HOST
from shardwise.machine.group import Group
from shardwise.machine.processes import launcher
from shardwise.machine.processes.job import Job
from shardwise.machine.random_state import one_run_at_a_time
from shardwise.model.identity import ModelIdentity, model_identity
from shardwise.model.languages import starting_from_target
from shardwise.model.lora.starting import adapter_folder, adapter_in, check_base, with_base_of, with_settings_of
from shardwise.model.lora.targets import what_lora_trains
from shardwise.model.quantise import format_in
from shardwise.model.spec import ModelSpec
from shardwise.model.tokenizer import load_tokenizer
from shardwise.options.base import names_of
from shardwise.options.quantisation import QuantisationOptions
from shardwise.options.recipes import as_recipe, train_options
from shardwise.options.training import RECIPE_VERSION, TrainOptions
from shardwise.options.unused import unmet_in_training
from shardwise.planning.plan import Plan
from shardwise.planning.site import Site
from shardwise.progress import shown_in_notebook
from shardwise.runtime.assembly import free_dropped_models
from shardwise.tasks.evaluation.held_out import TOKENS_AT_HAND
from shardwise.tasks.training.held_out import held_out_metrics, mix_of
from shardwise.tasks.training.interfaces import Position
from shardwise.tasks.training.loop import Loop
from shardwise.tasks.training.metrics import (
    COMPLETIONS_FILE,
    METRICS_FILE,
    Callback,
    Journal,
    Line,
    import_trackers,
    read_metrics,
    recording,
)
from shardwise.tasks.training.objectives.resources import Resources
from shardwise.tasks.training.objectives.rewards import Rewards
from shardwise.tasks.training.objectives.table import OBJECTIVES
from shardwise.tasks.training.resuming import Candidate, Continuation, Identity
from shardwise.tasks.training.run_folder import RunFolder
from shardwise.tasks.training.saved_check import ROUNDED_TOLERANCE
from shardwise.tasks.training.saving import Saver
from shardwise.tasks.training.schedule import total_steps
from shardwise.tasks.training.tuning import Tuning, Weights
from shardwise.weights.open_file import closing_files_in

logger = logging.getLogger(__name__)

_COMPARED = 4


@dataclass(frozen=True)
class Run:
    output_dir: Path
    metrics: list[Line]
    """The lines of metrics.jsonl."""
    exported_step: int = 0
    """The step whose weights the result has: the last, or the best with `load_best_model_at_end`."""


@dataclass(frozen=True)
class _Setup:
    """What the options name, opened and checked. No weight has been read."""

    options: TrainOptions
    folder: RunFolder
    opened: Opened
    builder: ExampleBuilder
    data: TrainingData
    tuning: Tuning
    candidate: Candidate
    rewards: Rewards
    frozen: ModelSpec | None
    """The teacher or the reference."""


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> Run:
    """Fine-tune a model. The options are those of `shardwise train`, and they override the recipe's.

    `model` may be a transformers model, which is left unchanged, and `tokenizer` a tokenizer. `data` and
    `eval_data` take paths, lists of rows and `datasets` objects. Each of `callbacks` gets every line of
    metrics.jsonl as it is written, and returning True ends the run there.
    """
    named = isinstance(options.get("tokenizer"), str | os.PathLike)
    tokenizer = None if named else options.pop("tokenizer", None)
    callbacks = options.pop("callbacks", None) or ()
    if not (
        isinstance(callbacks, list | tuple) and all(callable(each) and not isinstance(each, type) for each in callbacks)
    ):
        raise ShardwiseError("callbacks must be a list of functions, each of which takes a line of metrics.")
    if any(map(inspect.iscoroutinefunction, callbacks)):
        raise ShardwiseError("callbacks are not awaited. Give plain functions, in place of those with async def.")
    settings = train_options(recipe, options)
    job = Job(
        f"{__name__}:run_training", (settings, tokenizer, callbacks), settings.logs, settings.strategy == "deepspeed"
    )
    with shown_in_notebook():
        run: Run = launcher.run(job, settings.processes)
    return run


@torch.enable_grad()
@one_run_at_a_time()
def run_training(
    group: Group,
    options: TrainOptions,
    tokenizer: Tokenizer | None,
    callbacks: Sequence[Callback] = (),
    on_plan: Callable[[Plan], None] = lambda _: None,
    dry_run: bool = False,
    hardware: str | None = None,
) -> Run:
    """Everything that can be refused is, before the output folder is touched."""
    setup = _set_up(options, tokenizer, dry_run)
    folder, identity = setup.folder, setup.candidate.identity
    if len(set(map(repr, group.all_gather((identity.model["weights"], identity.data))))) > 1:
        raise ShardwiseError("The processes read different models or data. Give every machine the same files.")
    if group.broadcast(folder.is_finished(setup.candidate)):
        logger.info("The run in %s is finished already.", folder.path)
        return _finished(folder, options)
    start = group.broadcast(folder.resume_point() if group.leads else None)
    if start is not None and not start.path.exists():
        raise ShardwiseError(f"{start.path} is not on this machine. Put --output-dir on storage that all share.")
    _train(setup, start, callbacks, on_plan, group, hardware)
    free_dropped_models()
    release_memory()
    if group.leads and options.lora_rank and setup.tuning.writes_model:
        _report_quantised_merge(setup, group)
    group.barrier()
    return _finished(folder, options)


def _finished(folder: RunFolder, options: TrainOptions) -> Run:
    metrics, step = read_metrics(folder.path / METRICS_FILE), folder.exported_step
    if step is None:
        step = migrations.exported_step(metrics, best=options.load_best_model_at_end)
    return Run(folder.path, metrics, step)


def _set_up(options: TrainOptions, tokenizer: Tokenizer | None, dry_run: bool) -> _Setup:
    folder = RunFolder(options)
    folder.check_free()
    import_trackers(options)
    initial = adapter_folder(str(options.lora_init)) if options.lora_init else None
    first = adapter_in(initial) if initial else None
    if first:
        options = with_base_of(first, options)
    resumes = folder.checkpoints.exists() or options.resume_from_checkpoint  # that compares the base's weights
    opened = open_model(options.model, options, tokenizer, dry_run=dry_run and not resumes, for_adapter=initial)
    options = options.filled(**{name: getattr(opened.quantisation, name) for name in names_of(QuantisationOptions)})
    others = (options.tokenizer, options.lora_init, options.teacher_model, options.ref_model)
    folder.check_inputs([*(each.name for each in opened.folders), *others, *options.data, *options.eval_data])
    known = len(opened.tokenizer)
    if initial and first:
        check_base(first, opened.spec, opened.folders)
        options = with_settings_of(first, options, opened.spec)
        if initial.find("tokenizer_config.json") and tokenizer is None and not options.tokenizer:
            # It may have tokens and languages of its own.
            opened = with_languages(replace(opened, tokenizer=load_tokenizer(initial)), options)
    model = model_identity(opened.spec, opened.tokenizer)  # before a template adds tokens
    builder = example_builder_for(
        opened, options, options, folder.rendering(), borrowed=tokenizer is not None, known=known
    )
    data = training_data(builder, options, folder.scratch, options.held_out_seed)
    opened = replace(opened, spec=starting_from_target(opened.spec, builder.vocabulary.tokenizer))
    tuning = Tuning(opened.spec, opened.folders, builder.vocabulary, options, first)
    rewards, frozen = Rewards(options.reward_funcs), frozen_spec(options, tuning, builder.vocabulary, dry_run=dry_run)
    candidate = _candidate(options, opened, model, builder, data, identify(frozen, options, tuning))
    if options.format_version < RECIPE_VERSION:
        _note_corrected_defaults(candidate, opened, tuning)
    return _Setup(options, folder, opened, builder, data, tuning, candidate, rewards, frozen)


def _candidate(
    options: TrainOptions,
    opened: Opened,
    model: ModelIdentity,
    builder: ExampleBuilder,
    data: TrainingData,
    frozen: tuple[ModelIdentity | None, Weights],
) -> Candidate:
    vocabulary, (frozen_model, frozen_sources) = builder.vocabulary, frozen
    identity = Identity(
        as_recipe(options),
        model,
        frozen_model,
        {source.name: source.examples.fingerprint for source in data.mixture.sources},
        [source.examples.fingerprint for source in data.held_out],
        len(vocabulary.tokenizer),
        asdict(vocabulary.rendering),
    )
    named = [each for each in (*options.data, *options.eval_data) if isinstance(each, str | os.PathLike)]
    files = [file for each in named for file in files_of(each)]
    corrections = migrations.corrected_examples(
        identity.settings,
        files,
        encoder_decoder=builder.limits.encoder_decoder,
        start_token=bool(added_around(vocabulary.tokenizer)[0]),
    )
    ignored = {name for unmet in unmet_in_training(options) for name in unmet.names}
    return Candidate(identity, opened.spec.sources, frozen_sources, files, ignored, corrections)


def _note_corrected_defaults(candidate: Candidate, opened: Opened, tuning: Tuning) -> None:
    multimodal = bool(tower_names(opened.spec.skeleton()))
    others = migrations.corrected_training(
        candidate.identity.settings, multimodal=multimodal, trains_rows=bool(tuning.scope.rows)
    )
    if corrections := [*candidate.corrections, *others]:
        logger.warning(
            "This recipe is from an earlier shardwise. These corrected defaults can make the run differ: %s.",
            "; ".join(corrections),
        )


def _train(
    setup: _Setup,
    start: Checkpoint | None,
    callbacks: Sequence[Callback],
    on_plan: Callable[[Plan], None],
    group: Group,
    hardware: str | None,
) -> None:
    """Plans the run, takes its steps and saves the result. The model in training is garbage afterwards."""
    options, folder, data, identity = setup.options, setup.folder, setup.data, setup.candidate.identity
    continuation = setup.candidate.continuing(start.state["identity"], start.manifest) if start else None
    position = _position(start, continuation, folder) if start and continuation else Position()
    total = _last_step(setup, continuation, position)
    loading = ExitStack()
    if start is not None:
        loading.enter_context(closing_files_in(start.path))
    spec = setup.tuning.spec(start.path if start else None)
    site, steps = Site.of(spec, options, group, hardware=hardware), range(position.step, total)
    model = model_to_train(spec, site)
    planned = plan_training(model, setup.frozen, site, data, options, folder, steps)
    root, plan, encoder_decoder = model.root, planned.plan, setup.builder.limits.encoder_decoder
    on_plan(plan)
    with ExitStack() as cleanup:
        resources = Resources(
            *(options, data.mixture, data.held_out, steps, group, encoder_decoder),
            share=not setup.tuning.has_dropout,
            rewards=setup.rewards,
            frozen=planned.hold_frozen,
            sampler=partial(sampler, model, planned.sampling, setup.builder.vocabulary.tokenizer, options),
            cleanup=cleanup,
        )
        objective, evaluate = OBJECTIVES[options.objective](resources), None
        trainer = cleanup.enter_context(open_trainer(model, plan, options, group))
        if options.lora_rank:
            logger.info("%s", what_lora_trains(spec))
        if start is not None:
            state = start.optimizer()  # it may cover weights that are frozen now
            trainer.restore({key: state[key] for key in state if "/" not in key or key.split("/")[0] in spec.trained})
        if not setup.tuning.reads_checkpoint:
            loading.close()
        check = saved_check(
            setup.opened.spec, root, plan, data.mixture.batch(0)[0][1].sequences[0], options.trust_remote_code
        )
        check = replace(check, tolerance=ROUNDED_TOLERANCE) if trainer.rounds_weights else check
        saver = Saver(folder, setup.tuning, identity, options, group, check)
        if data.held_out:
            size, mix = _evaluated_together(options, data, group), mix_of(data.held_out, data.mixture)
            evaluate = partial(
                held_out_metrics, objective, trainer.runner, data.held_out, size, options.seed, group, mix
            )
        name = options.run_name or folder.path.resolve().name
        summary = RunSummary(name, identity.settings, plan, data.mixture.sources, data.held_out, total, __version__)
        leading = _documented(folder, identity, start, summary, options, callbacks)
        with leading if group.leads else nullcontext(Journal()) as journal:
            Loop(trainer, objective, data.mixture, encoder_decoder, evaluate, saver, journal, options, group).run(
                position
            )


def _last_step(setup: _Setup, continuation: Continuation | None, position: Position) -> int:
    options = setup.options
    total = total_steps(options, setup.data.mixture.steps_in_epoch)
    if continuation and continuation.examples_corrected and options.max_steps is None:
        total = max(total, position.step)  # the corrected epochs may be over already, and only the result is left
    if position.step > total:
        raise ShardwiseError(f"The run is at step {position.step}, past the {total} now asked for. Raise --max-steps.")
    return total


def _report_quantised_merge(setup: _Setup, group: Group) -> None:
    if stored := format_in(setup.opened.spec):
        folder = setup.folder.path
        adapted = replace(setup.opened, spec=setup.tuning.result(folder / "adapter")[0])
        examples = [example.sequences[0] for _, example in setup.data.mixture.batch(0)[:_COMPARED]]
        into, on = f"the dequantised weights of its {stored} base", f"{len(examples)} training examples"
        report_merge(adapted, into, folder / "model", examples, on, _own_share(setup.options, group))


@contextmanager
def _documented(
    folder: RunFolder,
    identity: Identity,
    start: Checkpoint | None,
    summary: RunSummary,
    options: TrainOptions,
    callbacks: Sequence[Callback],
) -> Iterator[Journal]:
    """Claims the folder, and keeps its metrics, report and model cards."""
    step = start.state["step"] if start else 0
    with (
        folder.claimed(identity, start),
        recording(folder.path, options, folder.id, identity.settings, step) as write_line,
    ):
        report = Report(folder.path, summary)
        try:
            yield Journal([write_line, report.add], callbacks, folder.path / COMPLETIONS_FILE)
            assert folder.exported_step is not None
            write_cards(folder.path, summary, report.add_export(folder.exported_step))
        finally:
            report.write()


def _own_share(options: TrainOptions, group: Group) -> TrainOptions:
    """For what the first process does alone, while the others still hold their part of the host's budget."""
    budget = options.budgets().get(HOST)
    if budget is None:
        return options
    share = (int(budget) - group.launcher_bytes) // group.local_size
    return replace(options, max_memory=(*options.max_memory, f"{HOST}={share}"))


def _position(start: Checkpoint, continuation: Continuation, folder: RunFolder) -> Position:
    for change in continuation.changes:
        logger.warning("From here on, a change applies: %s.", change)
    for note in continuation.notes:
        logger.warning("%s", note)
    step, best = start.state["step"], start.state["best_step"]
    logger.info("Resuming after step %d.", step)
    position = Position(step, evaluation_due=start.state.get("evaluation_due", False))
    if not continuation.best_loss_holds:
        return position
    position = replace(
        position, lowest_loss=start.state.get("lowest_loss"), evaluations_since=start.state.get("evaluations_since", 0)
    )
    if best is None:
        return position
    if folder.best_checkpoint(start) is None:
        logger.warning(
            "Step %d had the lowest evaluation loss, and its checkpoint is gone. Only later steps compete.", best
        )
        return position
    return replace(position, best_step=best, best_loss=start.state["best_loss"])


def _evaluated_together(options: TrainOptions, data: TrainingData, group: Group) -> int:
    """The plan has room for one step's hidden states of a teacher, or samples."""
    if options.samples or options.needs.frozen == "teacher":
        return min(options.batch_size, data.mixture.size)
    return group.size * max(TOKENS_AT_HAND // max(source.examples.longest for source in data.held_out), 1)
