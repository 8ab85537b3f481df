"""Notes on options that have no effect in this job. A released option is never refused for that."""

import logging
import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from shardwise.options.base import flag, names_of
from shardwise.options.model import ModelOptions
from shardwise.options.objective import OPTIONS_OF, ObjectiveOptions
from shardwise.options.planning import PlanOptions
from shardwise.options.training import LoraOptions, TrainOptions

logger = logging.getLogger(__name__)


def note_unused(options: Any, names: Collection[str], when: str) -> None:
    """Names those that are not at their default. `when` ends the sentence, as in "without --do-sample"."""
    changed = [flag(f.name) for f in fields(options) if f.name in names and getattr(options, f.name) != f.default]
    if changed:
        logger.warning("%s %s no effect %s.", ", ".join(changed), "have" if changed[1:] else "has", when)


def all_but(options: Any, *names: str) -> set[str]:
    return set(names_of(options)) - set(names)


def note_unused_in_loading(options: ModelOptions, model: object) -> None:
    note_unused(options, ["bnb_4bit_quant_storage"], "here, as it only relabels the bytes")
    if not options.load_in_4bit:
        note_unused(options, ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant"], "without --load-in-4bit")
    if not (options.load_in_4bit or options.load_in_8bit):
        note_unused(options, ["llm_int8_skip_modules", "quantize_experts"], "without --load-in-4bit or --load-in-8bit")
    if not isinstance(model, str | os.PathLike) or Path(os.path.expanduser(model)).exists():  # noqa: PTH111
        note_unused(options, ["revision"], "on a model that is not from the hub")
    if not isinstance(model, str | os.PathLike):
        note_unused(options, ["gguf_file"], "on a model that is in memory already")


def note_unused_in_training(options: TrainOptions, processes: int) -> None:
    others = set(names_of(ObjectiveOptions)) - {"objective", *OPTIONS_OF[options.objective]}
    note_unused(options, others, f"with --objective {options.objective}")
    if options.objective == "grpo" and not options.beta:
        note_unused(options, ["ref_model"], "without --beta")
    if options.warmup_steps:
        note_unused(options, ["warmup_ratio"], "with --warmup-steps")
    if not (options.lora_rank or options.lora_init):
        note_unused(options, [*names_of(LoraOptions), "merge"], "without --lora-rank")
    if not (options.eval_data or options.validation_split_percentage):
        note_unused(options, ["eval_steps", "eval_on_start"], "without --eval-data or --validation-split-percentage")
    elif not (options.eval_steps or options.resume or options.resume_from_checkpoint):
        note_unused(options, ["load_best_model_at_end"], "without --eval-steps, as only the last step is evaluated")
    if options.lora_rank and not options.merge:
        note_unused(options, ["save_dtype"], "with --no-merge, as an adapter is always float32")
    if options.optimizer != "adamw":
        note_unused(options, ["adam_beta1", "adam_beta2"], f"with --optimizer {options.optimizer}")
    if options.max_steps:
        note_unused(options, ["num_train_epochs"], "with --max-steps")
    if not options.dataset_name:
        note_unused(options, ["dataset_config"], "without --dataset-name")
    if options.resume_from_checkpoint:
        note_unused(options, ["resume"], "with --resume-from-checkpoint")
    if processes == 1 and options.strategy != "deepspeed":
        note_unused(options, ["strategy"], "in one process")
    if processes != options.processes:
        note_unused(options, ["processes"], f"under a launcher that started {processes}")


def note_unused_in_plan(options: PlanOptions) -> None:
    note_unused(options, ["tokenizer"], "on a plan, which reads only the model's config")
    if options.task != "generate":
        note_unused(options, ["max_new_tokens", "num_beams", "num_return_sequences"], "without --task generate")
    elif options.num_beams >= options.num_return_sequences:
        note_unused(options, ["num_return_sequences"], "on memory, with at least as many beams")
    if options.task != "train":
        note_unused(options, ["optimizer", "gradient_checkpointing", "strategy"], "without --task train")
    if options.task != "train" or options.hardware:
        note_unused(options, ["offload_folder"], "with --hardware" if options.hardware else "without --task train")
    if not options.lora_rank:
        note_unused(options, ["lora_target_modules", "lora_target_parameters"], "without --lora-rank")
