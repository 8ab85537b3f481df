"""Sets up, plans and runs training."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise import migrations
from shardwise.api.read_back import ReadBack
from shardwise.api.reporting.model_card import write_cards
from shardwise.api.reporting.report import Report
from shardwise.api.sampling import sampler
from shardwise.api.train_plan import model_to_train, plan_training
from shardwise.api.train_setup import TrainingSetup
from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError
from shardwise.formats.checkpoint import MANIFEST, Checkpoint
from shardwise.layouts.training.build import open_trainer
from shardwise.machine.allocator import release_memory
from shardwise.machine.group import Group
from shardwise.machine.processes import launcher
from shardwise.machine.processes.worker import Entrypoint
from shardwise.machine.random_state import one_run_at_a_time
from shardwise.model.lora.targets import what_lora_trains
from shardwise.options.recipes import train_options
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.site import Site
from shardwise.progress import shown_in_notebook
from shardwise.runtime.assembly import free_dropped_models
from shardwise.tasks.training import metrics
from shardwise.tasks.training.loop import Loop
from shardwise.tasks.training.metrics import METRICS_FILE, Callback, Line, MetricsLog, read_metrics
from shardwise.tasks.training.objectives.base import Objective, Resources
from shardwise.tasks.training.objectives.distill import Distill
from shardwise.tasks.training.objectives.dpo import Dpo
from shardwise.tasks.training.objectives.grpo import Grpo
from shardwise.tasks.training.objectives.sft import Sft
from shardwise.tasks.training.saving import Saver, TrainerState
from shardwise.weights.open_file import closing_files_in

logger = logging.getLogger(__name__)

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "distill": Distill, "grpo": Grpo}


@dataclass(frozen=True)
class Run:
    output_dir: Path
    metrics: list[Line]
    """The lines of metrics.jsonl."""
    exported_step: int = 0
    """The step whose weights the result has: the last, or the best with `load_best_model_at_end`."""


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> Run:
    """Fine-tune a model. The options are those of `shardwise train`, and they override the recipe's.

    `model` may be a transformers model, which is left unchanged, and `tokenizer` a tokenizer. `data` and
    `eval_data` take paths, lists of rows and `datasets` objects. Each of `callbacks` gets every line of
    metrics.jsonl as it is written, and returning True ends the run there.
    """
    named = isinstance(options.get("tokenizer"), str | os.PathLike)
    tokenizer = None if named else options.pop("tokenizer", None)
    callbacks = options.pop("callbacks", None) or ()
    is_list = isinstance(callbacks, list | tuple)
    if not (is_list and all(callable(each) and not isinstance(each, type) for each in callbacks)):
        raise ShardwiseError("callbacks must be a list of functions, each of which takes a line of metrics.")
    if any(map(inspect.iscoroutinefunction, callbacks)):
        raise ShardwiseError("callbacks are not awaited. Give plain functions, in place of those with async def.")
    settings = train_options(recipe, options)
    job = Entrypoint(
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
    """Runs on each rank. It checks the job before touching the output folder."""
    setup = TrainingSetup(options, tokenizer, dry_run, hardware)
    folder, identity = setup.folder, setup.resume_check.identity
    if len(set(map(repr, group.all_gather((identity.model["weights"], identity.data))))) > 1:
        raise ShardwiseError("The processes read different models or data. Give every machine the same files.")
    if group.broadcast(folder.is_finished(setup.resume_check)):
        logger.info("The run in %s is finished already.", folder.path)
    else:
        _train(setup, group, callbacks, on_plan)
        free_dropped_models()
        release_memory()
        group.barrier()
    lines, step = read_metrics(folder.path / METRICS_FILE), folder.exported_step
    if step is None:
        step = migrations.exported_step(lines, best=options.load_best_model_at_end)
    return Run(folder.path, lines, step)


def _train(setup: TrainingSetup, group: Group, callbacks: Sequence[Callback], on_plan: Callable[[Plan], None]) -> None:
    """Plans the run, takes its steps and saves the result. The model can be collected once this returns."""
    options, data, tuning = setup.options, setup.data, setup.tuning
    start = group.broadcast(setup.folder.resume_point() if group.leads else None)
    total = options.max_steps or math.ceil(Fraction(str(options.num_train_epochs)) * data.mixture.steps_in_epoch)
    position, total = _resumed(setup, start, total) if start else (TrainerState(), total)
    steps = range(position.step, total)
    loading = ExitStack()
    if start is not None:
        loading.enter_context(closing_files_in(start.path))
    spec = tuning.spec(start.path if start else None)
    site = replace(Site.of(spec, options, group, hardware=setup.hardware), advises=setup.dry_run)
    model = model_to_train(spec, site)
    planned = plan_training(model, site, setup, steps)
    on_plan(plan := planned.plan)
    with ExitStack() as cleanup:
        resources = Resources(
            *(options, data.mixture, data.held_out, steps, group, model.root.structure.is_encoder_decoder),
            share=not tuning.has_dropout,
            loss=setup.loss,
            rewards=setup.rewards,
            metrics=setup.metrics,
            frozen=planned.hold_frozen,
            sampler=partial(sampler, model, planned.sampling, setup.tokenizer, options),
            cleanup=cleanup,
        )
        objective = OBJECTIVES[options.objective](resources)
        trainer = cleanup.enter_context(open_trainer(model, plan, options, group))
        if options.lora_rank:
            logger.info("%s", what_lora_trains(spec))
        if start is not None:
            state = start.optimizer()  # it may cover weights that are frozen now
            trainer.restore({key: state[key] for key in state if "/" not in key or key.split("/")[0] in spec.trained})
        if not tuning.frozen_since:
            loading.close()
        check = ReadBack(setup, model.root, plan, rounded=trainer.rounds_weights)
        saver = Saver(trainer, setup.folder, tuning, setup.resume_check.identity, options, group, check)
        metrics_log = MetricsLog()
        if group.leads:
            metrics_log = cleanup.enter_context(_run_records(setup, start, plan, steps.stop, callbacks))
        Loop(objective, saver, metrics_log).run(position)


@contextmanager
def _run_records(
    setup: TrainingSetup, start: Checkpoint | None, plan: Plan, total: int, callbacks: Sequence[Callback]
) -> Iterator[MetricsLog]:
    """Claims the folder, and keeps its metrics, report and model cards."""
    folder, options, identity = setup.folder, setup.options, setup.resume_check.identity
    step = start.state["step"] if start else 0
    with folder.claimed(identity, start), ExitStack() as stack:
        trackers = list(metrics.trackers(stack, folder.path, options, folder.id, identity.settings, step))
        report = Report(setup, plan, total)
        try:
            yield MetricsLog([*trackers, report.add], callbacks, folder.path)
            assert folder.exported_step is not None
            report.exported = metrics.metrics_of_step(read_metrics(folder.path / METRICS_FILE), folder.exported_step)
            write_cards(report)
        finally:
            report.write()


def _resumed(setup: TrainingSetup, start: Checkpoint, total: int) -> tuple[TrainerState, int]:
    """Returns the state from which a run of `total` steps goes on, and the step at which it then ends."""
    if not start.path.exists():
        raise ShardwiseError(f"{start.path} is not on this machine. Put --output-dir on storage that all share.")
    continuation = setup.resume_check.continuing(start.state["identity"], start.path / MANIFEST)
    for note in (*(f"From here on, a change applies: {each}." for each in continuation.changes), *continuation.notes):
        logger.warning("%s", note)
    stored = TrainerState(**{name: start.state[name] for name in asdict(TrainerState()) if name in start.state})
    logger.info("Resuming after step %d.", stored.step)
    # The epochs of corrected examples may be over already, and then only the result is left.
    if stored.step > total and not (continuation.examples_corrected and setup.options.max_steps is None):
        raise ShardwiseError(f"The run is at step {stored.step}, past the {total} now asked for. Raise --max-steps.")
    if not continuation.best_loss_holds:
        stored = TrainerState(stored.step, evaluation_due=stored.evaluation_due)
    elif stored.best_step is not None and setup.folder.best_checkpoint(start) is None:
        note = "Step %d had the best evaluation, and its checkpoint is gone. Only later steps compete."
        logger.warning(note, stored.best_step)
        stored = replace(stored, best_step=None, best_loss=None)
    return stored, max(total, stored.step)
