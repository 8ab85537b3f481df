"""`train`: from options to a finished run."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.api.data import TrainingData, encoder_for, training_data
from shardwise.api.opening import Planner, Site, arithmetic_dtype, open_model
from shardwise.checkpoint.training_state import Checkpoint, checkpoint_path
from shardwise.evaluation.held_out import source_losses
from shardwise.group import Group
from shardwise.layouts.checkpointing import checkpoint_blocks
from shardwise.layouts.engine import Engine
from shardwise.layouts.local import LocalLayout
from shardwise.model.assembly import assemble
from shardwise.model.blueprint import Blueprint
from shardwise.model.edits import dropout_rates
from shardwise.model.internals import Tokenizer
from shardwise.options.recipes import as_recipe, train_options
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workload import Training
from shardwise.training.interfaces import Position
from shardwise.training.loop import Loop
from shardwise.training.metrics import METRICS_FILE, Line, import_trackers, read_metrics, recording
from shardwise.training.resuming import Identity
from shardwise.training.run_folder import RunFolder
from shardwise.training.saving import Saver
from shardwise.training.tuning import Tuning

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    output_dir: Path
    metrics: list[Line]
    """The lines of metrics.jsonl."""


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> Run:
    """Fine-tune a model. The options are those of `shardwise train`, and they override the recipe's.

    `model` may be a transformers model, which is left unchanged, and `tokenizer` a tokenizer. `data` and
    `eval_data` take paths, lists of rows and `datasets` objects.
    """
    named = isinstance(options.get("tokenizer"), str | os.PathLike)
    tokenizer = None if named else options.pop("tokenizer", None)
    return run_training(train_options(recipe, options), tokenizer, lambda plan: None, Group())


def run_training(
    options: TrainOptions, tokenizer: Tokenizer | None, on_plan: Callable[[Plan], None], group: Group
) -> Run:
    """Everything that can be refused is, before the output folder is touched."""
    folder = RunFolder(options)
    folder.check_free()
    import_trackers(options)
    opened = open_model(options.model, options, tokenizer)
    folder.check_inputs([*(each.name for each in opened.folders), options.tokenizer, *options.data, *options.eval_data])
    encoder = encoder_for(opened, options, borrowed=tokenizer is not None)
    options = replace(options, max_length=encoder.shape.max_length)
    data = training_data(encoder, options, folder.scratch)
    tuning = Tuning(opened.blueprint, next(iter(opened.folders), None), encoder.vocabulary, options)
    fingerprints = {source.name: source.examples.fingerprint for source in data.mixture.sources}
    identity = Identity(as_recipe(options), tuning.fingerprint, fingerprints)
    if folder.is_finished(identity):
        logger.info("The run in %s is finished already.", folder.path)
        return Run(folder.path, read_metrics(folder.path / METRICS_FILE))

    start = group.from_leader(folder.resume_point() if group.leads else None)
    position = _position(start, identity, folder)
    engine = _engine(tuning.blueprint(start.path if start else None), data, options, on_plan, group)
    if start is not None:
        engine.restore(start.optimizer())
    saver = Saver(folder, tuning, encoder.vocabulary, identity, options, group)
    evaluate = partial(_evaluate, engine, data, group) if data.held_out else None
    with ExitStack() as stack:
        record: Callable[[Line], None] = lambda line: None  # noqa: E731
        if group.leads:
            stack.enter_context(folder.claimed(identity, start))
            record = stack.enter_context(recording(folder.path, options, folder.id, identity.settings, position.step))
        Loop(engine, data.mixture, encoder.shape.encoder_decoder, evaluate, saver, record, options, group).run(position)
    group.wait()
    return Run(folder.path, read_metrics(folder.path / METRICS_FILE))


def _position(start: Checkpoint | None, identity: Identity, folder: RunFolder) -> Position:
    if start is None:
        return Position()
    for change in identity.changes_from(Identity(**start.state["identity"])):
        logger.warning("From here on, a change applies: %s.", change)
    step, best = start.state["step"], start.state["best_step"]
    logger.info("Resuming after step %d.", step)
    has_best = best is not None and checkpoint_path(folder.checkpoints, best).exists()
    return Position(step, best, start.state["best_loss"]) if has_best else Position(step)


def _workload(blueprint: Blueprint, data: TrainingData, options: TrainOptions, group: Group) -> Training:
    longest = max(source.examples.longest for source in (*data.mixture.sources, *data.held_out))
    examples = -(-min(options.batch_size, data.mixture.size) // group.size)
    rates = dropout_rates(blueprint.config)
    return Training(
        length=longest,
        tokens=examples * longest,
        optimizer=options.optimizer,
        checkpointing={"auto": None, "on": True, "off": False, True: True, False: False}[
            options.gradient_checkpointing
        ],
        micro_batch_tokens=options.micro_batch_tokens,
        attention_dropout=any(rate for name, rate in rates.items() if name.startswith("att")),
        lora=options.lora_rank > 0,
    )


def _engine(
    blueprint: Blueprint,
    data: TrainingData,
    options: TrainOptions,
    on_plan: Callable[[Plan], None],
    group: Group,
) -> Engine:
    site = Site.of(blueprint, options)
    dtype = arithmetic_dtype(options, site.survey().compute)
    root = assemble(blueprint, torch.float32)
    root.autocast = None if dtype == torch.float32 else dtype
    plan = Planner(blueprint.name, root, dtype, site).plan(_workload(blueprint, data, options, group))
    on_plan(plan)
    LocalLayout(root, blueprint.sources).follow(plan)
    if plan.method.checkpointing:
        checkpoint_blocks(root)
    return Engine(root, plan.method.piece, options, group)


def _evaluate(engine: Engine, data: TrainingData, group: Group) -> dict[str, float]:
    overall, each = source_losses(engine.runner, data.held_out, group)
    return {"eval_loss": overall.loss} | {f"eval_{name}_loss": found.loss for name, found in each.items()}
