"""Options that a job does not act on.

One is refused if ignoring it would give another result than the user asked for. One that is only redundant, or
overridden by another, gets a note.
"""

import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.options.base import flag, names_of
from shardwise.options.model import ModelOptions
from shardwise.options.planning import JobOptions, PlanOptions
from shardwise.options.training import LoraOptions, ObjectiveOptions, PlannedObjective, TrainOptions

logger = logging.getLogger(__name__)

Unmet = tuple[Collection[str], str, str]
"""Holds options that do nothing, the option whose value is the cause, and an end for "It has no effect"."""


def changed(options: Any, names: Collection[str]) -> list[str]:
    """Returns those of these options that are not at their default."""
    return [each.name for each in fields(options) if each.name in names and getattr(options, each.name) != each.default]


def _without_effect(options: Any, names: Collection[str], when: str) -> str | None:
    flags = list(map(flag, changed(options, names)))
    return f"{', '.join(flags)} {'have' if flags[1:] else 'has'} no effect {when}." if flags else None


def note_unused(options: Any, names: Collection[str], when: str) -> None:
    """Names those that are not at their default. `when` ends the sentence, as in "without --do-sample"."""
    if message := _without_effect(options, names, when):
        logger.warning("%s", message)


def refuse_unused(options: Any, names: Collection[str], when: str) -> None:
    """Refuses unused options without which the result would not be what was asked for."""
    if message := _without_effect(options, names, when):
        missing = when.removeprefix("without ")
        them = "them" if changed(options, names)[1:] else "it"
        raise ShardwiseError(
            f"{message} " + (f"Leave {them} out." if missing == when else f"Give {missing}, or leave {them} out.")
        )


def all_but(options: Any, *names: str) -> set[str]:
    return set(names_of(options)) - set(names)


def _unmet_in_loading(options: ModelOptions) -> Iterator[Unmet]:
    if not options.load_in_4bit:
        yield ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant"], "load_in_4bit", "without --load-in-4bit"


def check_loading(options: ModelOptions, model: object) -> None:
    for names, _, when in _unmet_in_loading(options):
        refuse_unused(options, names, when)
    if not (options.load_in_4bit or options.load_in_8bit):
        note_unused(options, ["llm_int8_skip_modules", "quantize_experts"], "without --load-in-4bit or --load-in-8bit")
    if not isinstance(model, str | os.PathLike) or Path(os.path.expanduser(model)).exists():  # noqa: PTH111
        check = note_unused if options.revision == "main" else refuse_unused
        check(options, ["revision"], "on a model that is not from the hub")
    if not isinstance(model, str | os.PathLike):
        refuse_unused(options, ["gguf_file"], "on a model that is in memory already")


def _unmet_in_objective(options: PlannedObjective) -> Iterator[Unmet]:
    needs, when = options.needs, f"with --objective {options.objective}"
    of_metrics = ["max_completion_length"] if isinstance(options, TrainOptions) and options.metric else []
    yield all_but(ObjectiveOptions, "objective", *needs.options, *of_metrics), "objective", when
    if needs.frozen and not needs.frozen_at(options.beta):
        yield ["ref_model"], "beta", "without --beta"


def unmet_in_training(options: TrainOptions) -> Iterator[Unmet]:
    yield from _unmet_in_loading(options)
    if isinstance(options.model, str) and Path(os.path.expanduser(options.model)).exists():  # noqa: PTH111
        yield ["revision"] if options.revision != "main" else [], "model", "on a model that is not from the hub"
    yield from _unmet_in_objective(options)
    if not (options.lora_rank or options.lora_init):
        yield all_but(LoraOptions, "lora_rank", "lora_init"), "lora_rank", "without --lora-rank"
    if not (options.eval_data or options.validation_split_percentage):
        when = "without --eval-data or --validation-split-percentage"
        deciding = ["metric_for_best_model", "load_best_model_at_end", "early_stopping_patience"]
        yield ["eval_steps", "eval_on_start", "metric", *deciding], "validation_split_percentage", when
    elif not options.eval_steps:
        yield ["early_stopping_patience"], "eval_steps", "without --eval-steps"
    if options.optimizer != "adamw":
        yield ["adam_beta1", "adam_beta2"], "optimizer", f"with --optimizer {options.optimizer}"
    if not options.dataset_name:
        yield ["dataset_config"], "data", "without --dataset-name"


def note_unused_in_training(options: TrainOptions, processes: int) -> None:
    if options.warmup_steps:
        note_unused(options, ["warmup_ratio"], "with --warmup-steps")
    if not (options.lora_rank or options.lora_init):
        note_unused(options, ["merge"], "without --lora-rank")
    if not (options.eval_steps or options.resume or options.resume_from_checkpoint):
        note_unused(options, ["load_best_model_at_end"], "without --eval-steps, as only the last step is evaluated")
    if not (options.load_best_model_at_end or options.early_stopping_patience):
        note_unused(options, ["metric_for_best_model"], "without --load-best-model-at-end or --early-stopping-patience")
    if options.lora_rank and options.merge is False:
        note_unused(options, ["save_dtype"], "with --no-merge, as an adapter is always float32")
    if options.max_steps:
        note_unused(options, ["num_train_epochs"], "with --max-steps")
    if options.resume_from_checkpoint:
        note_unused(options, ["resume"], "with --resume-from-checkpoint")
    if processes == 1 and options.strategy != "deepspeed":
        note_unused(options, ["strategy"], "in one process")
    if processes != options.processes:
        note_unused(options, ["processes"], f"under a launcher that started {processes}")


def check_plan(options: PlanOptions) -> None:
    note_unused(options, ["tokenizer", "src_lang", "tgt_lang"], "on a plan, which reads only the model's config")
    if options.task != "generate":
        of_generating = ["max_new_tokens", "num_beams", "num_return_sequences", "kv_cache_dtype"]
        refuse_unused(options, of_generating, "without --task generate")
    elif options.num_beams >= options.num_return_sequences:
        note_unused(options, ["num_return_sequences"], "on memory, with at least as many beams")
    if options.task != "train":
        shared = ["batch_size", "max_length", "processes", *(["offload_folder"] if options.task == "generate" else [])]
        refuse_unused(options, all_but(JobOptions, *shared) & set(names_of(TrainOptions)), "without --task train")
    for names, _, when in _unmet_in_objective(options):
        refuse_unused(options, names, when)
    if options.needs.frozen == "teacher" and options.teacher_model is None:
        raise ShardwiseError(f"--objective {options.objective} needs a teacher. Give --teacher-model.")
    if options.hardware:
        note_unused(options, ["offload_folder", "output_dir"], "with --hardware")
    if not options.lora_rank:
        note_unused(options, ["merge"], "without --lora-rank")
        refuse_unused(options, ["lora_target_modules", "lora_target_parameters"], "without --lora-rank")
