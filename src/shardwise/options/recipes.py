"""Recipes: training options in a YAML file, our own or the user's."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwise import migrations
from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.options.base import flag, names_of, parse
from shardwise.options.data import TemplateOptions
from shardwise.options.deepspeed import batch_factors, with_config
from shardwise.options.files import read_yaml
from shardwise.options.launch import launched_rank
from shardwise.options.model import spelt_out
from shardwise.options.training import NEEDS, RECIPE_VERSION, FamiliarOptions, SavingOptions, SpeedOptions, TrainOptions
from shardwise.options.unused import changed, note_unused, note_unused_in_training, refuse_unused, unmet_in_training

logger = logging.getLogger(__name__)

RECIPE_FILE = "recipe.yaml"
_SHIPPED = Path(__file__).parent.parent / "recipes"
_SYNONYMS = {
    "lora_r": "lora_rank",
    "optim": "optimizer",
    "activation_checkpointing": "gradient_checkpointing",
}
_NOT_STORED = ("resume", "resume_from_checkpoint", "overwrite_output_dir", "format_version")
_PATHS = (
    "model",
    "tokenizer",
    "data",
    "eval_data",
    "chat_template",
    "tools",
    "device_map",
    "output_dir",
    "offload_folder",
    "dataset_name",
    "deepspeed",
    "lora_init",
    "ref_model",
    "teacher_model",
)
# Alternatives: if one of a group is given, the values that a recipe or a resumed run has for that group are dropped.
_RIVALS = (("max_steps", "num_train_epochs"), ("warmup_steps", "warmup_ratio"))
_OF_A_RECIPE = (("data", "dataset_name", "dataset_config"), *_RIVALS)
_OF_A_RUN = (("strategy", "deepspeed", "device_map"), *_RIVALS)


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def read_recipe(name: str | os.PathLike[str]) -> dict[str, Any]:
    path = _SHIPPED / f"{name}.yaml" if name in shipped_recipes() and not Path(name).is_file() else Path(name)
    if not path.is_file():
        raise ShardwiseError(
            f"There is no recipe {name}.{did_you_mean(str(name), shipped_recipes())}\n"
            f"Give a YAML file or one of: {', '.join(shipped_recipes())}. A model goes after --model."
        )
    values = read_yaml(path, _plain)
    version = str(values.pop("format_version", RECIPE_VERSION)).removesuffix(".0")
    if version not in ("1", str(RECIPE_VERSION)):
        raise ShardwiseError(f"{path} has format version {version}, which is newer than this shardwise. Upgrade it.")
    return migrations.recipe(values) if version == "1" else values


def _resumed_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of the run that these options resume, if there is one."""
    if checkpoint := values.get("resume_from_checkpoint"):
        try:
            manifest = json.loads(Path(checkpoint, "checkpoint.json").expanduser().read_bytes())
            settings = dict(manifest["state"]["identity"]["settings"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}  # opening the checkpoint says what is wrong with it
        settings.pop("output_dir", None)
        return migrations.run_settings(settings)
    if not (values.get("resume") and isinstance(values.get("output_dir"), str | os.PathLike)):
        return {}
    folder = Path(values["output_dir"]).expanduser()
    has_recipe = (folder / RECIPE_FILE).exists()
    if values.keys() & {"model", "lora_init"} and not (has_recipe and (folder / "run.json").exists()):
        return {}
    if not has_recipe:
        raise ShardwiseError(f"{folder} holds no run to resume. Check --output-dir, or give --model to start one.")
    settings = read_recipe(folder / RECIPE_FILE)
    return migrations.with_stored_split(settings) if settings.pop("format_version", None) == 1 else settings


def _overridden(values: Mapping[str, Any], by: Mapping[str, Any], groups: Iterable[Sequence[str]]) -> dict[str, Any]:
    dropped = {name for group in groups if by.keys() & set(group) - {"dataset_config"} for name in group}
    return {name: value for name, value in values.items() if name not in dropped} | dict(by)


def _plain(key: object) -> str:
    name = str(key).strip().lower().removeprefix("--").replace("-", "_")
    return _SYNONYMS.get(name, name)


def train_options(recipe: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> TrainOptions:
    """Returns the options given, over the recipe's, over those of a run that is resumed."""
    given = spelt_out(given)
    names = [_plain(key) for key in given]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ShardwiseError(f"{repeated} is given twice, under two of its names. Remove one.")
    given = dict(zip(names, given.values(), strict=True))
    values = read_recipe(recipe) if recipe else {}
    stored = _resumed_settings(values | given)
    requested = parse(SpeedOptions, {"processes": (stored | values | given).get("processes", 1)}).processes
    processes = launched.size if (launched := launched_rank()) else requested
    factors = ("per_device_train_batch_size", "gradient_accumulation_steps")
    if any(name in given for name in factors):  # one may be in the recipe, and the other given
        given = {name: values.pop(name) for name in factors if name in values} | given
    config = (values | given).get("deepspeed")  # or in a DeepSpeed file
    values, given = _translated(values, processes, config), _translated(given, processes, config)
    # A recipe of version 1 may hold options that its run ignored.
    asked = [given] if values.get("format_version") == 1 else [values, given]
    values = _overridden(values, given, _OF_A_RECIPE)
    rivals = [
        group for group in _OF_A_RUN if any(values.get(name, stored.get(name)) != stored.get(name) for name in group)
    ]
    rivals += [group for group in _RIVALS if group[1] in given]  # a stored first one would override it
    merged = _overridden(stored, values, rivals)
    _refuse_objects(merged)
    options = parse(TrainOptions, with_config(merged, processes) if merged.get("deepspeed") else merged)
    options = options.filled(format_version=RECIPE_VERSION) if stored else options
    _check_together(options)
    options = _without_unmet(options, asked)
    note_unused_in_training(options, processes)
    usual_rate = 2e-4 if options.lora_rank or options.lora_init else 5e-5
    return options.filled(
        beta=options.needs.beta if options.beta is None else options.beta,
        learning_rate=usual_rate if options.learning_rate is None else options.learning_rate,
        lora_alpha=options.lora_alpha or (None if options.lora_init else 2.0 * options.lora_rank) or None,
    )


def _refuse_objects(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, str) and re.fullmatch(r"<\S+ in memory>", each):
                raise ShardwiseError(f"The run was given {name} as {each}, which a file cannot keep. Give it again.")


def _without_unmet(options: TrainOptions, asked: Sequence[Mapping[str, Any]]) -> TrainOptions:
    """An option that would do nothing is refused, unless a later layer of options is what made it do nothing."""
    layer = {name: at for at, each in enumerate(asked) for name in each}
    for names, cause, when in unmet_in_training(options):
        refuse_unused(options, [name for name in names if layer.get(name, -1) >= layer.get(cause, 0)], when)
        note_unused(options, names, when)
        options = options.filled(**{name: getattr(TrainOptions, name) for name in changed(options, names)})
    return options


def _check_together(options: TrainOptions) -> None:
    objective = options.objective
    if options.model is None and not options.lora_init:
        raise ShardwiseError("Training needs --model. Give it, or a recipe that has it.")
    if not options.output_dir:
        raise ShardwiseError("Training needs --output-dir. Give it, or a recipe that has it.")
    if not (options.data or options.dataset_name):
        raise ShardwiseError("There is nothing to train on. Give --data or --dataset-name.")
    for name, needs in NEEDS.items():
        if needs.required and (objective == name) == (getattr(options, needs.required) in (None, ())):
            raise ShardwiseError(f"--objective {name} and {flag(needs.required)} go together. Give both or neither.")
    if options.needs.beta and options.beta == 0:
        raise ShardwiseError(
            f"With --beta 0, {objective} would learn nothing. Raise it: {options.needs.beta} is usual."
        )
    if options.needs.learns_from != "replies" and options.router_aux_loss_coef:
        raise ShardwiseError(
            f"--router-aux-loss-coef counts every sequence's own tokens, and {objective} reads a prompt once for "
            "several. Leave it out."
        )
    if (options.samples or options.metric) and options.strategy in ("fsdp", "deepspeed"):
        raise ShardwiseError(
            f"{objective if options.samples else '--metric'} samples from whole weights, and --strategy "
            f"{options.strategy} cuts them up. Use --strategy ddp."
        )
    if options.metric and options.validation_split_percentage and options.held_out_seed is not None:
        raise ShardwiseError("--metric cannot find the rows that an earlier release held out. Start a new run.")


def _translated(values: dict[str, Any], processes: int, deepspeed: object) -> dict[str, Any]:
    familiar = parse(FamiliarOptions, {name: values.pop(name) for name in names_of(FamiliarOptions) if name in values})
    if "no_merge" in values:
        merge = not parse(SavingOptions, {"merge": values.pop("no_merge")}).merge
        if values.setdefault("merge", merge) != merge:
            raise ShardwiseError("merge and no_merge disagree. Give one of them.")
    if familiar.bf16 or familiar.fp16:
        dtype = "bfloat16" if familiar.bf16 else "float16"
        if (familiar.bf16 and familiar.fp16) or values.setdefault("dtype", dtype) != dtype:
            raise ShardwiseError("--bf16, --fp16 and --dtype disagree. Give one of them.")
    if familiar.per_device_train_batch_size or familiar.gradient_accumulation_steps:
        if "batch_size" in values:
            raise ShardwiseError(
                "--batch-size is the whole step, so it leaves no room for --per-device-train-batch-size or "
                "--gradient-accumulation-steps. Give one or the other."
            )
        examples, steps = batch_factors(str(deepspeed)) if deepspeed else (None, None)
        examples = familiar.per_device_train_batch_size or examples or 8
        steps = familiar.gradient_accumulation_steps or steps or 1
        values["batch_size"] = examples * steps * processes
        factors = f"{examples} examples a device, {steps} accumulation steps and {processes} processes"
        logger.warning("%s make --batch-size %d.", factors, values["batch_size"])
    return values


def as_recipe(options: TrainOptions) -> dict[str, Any]:
    """Returns every setting as plain values. Paths are absolute, and an object in memory is only named."""
    values: dict[str, Any] = {"format_version": RECIPE_VERSION}
    for name in ("model", *names_of(options)):
        value = getattr(options, name)
        if name in names_of(TemplateOptions) and not isinstance(value, str):
            values[name] = json.loads(json.dumps(value, default=lambda each: _plain_value(each, is_path=False)))
        elif name in ("reward_funcs", "metric"):
            values[name] = list(map(_function_name, value))
        elif name == "loss" and value is not None:
            values[name] = _function_name(value)
        elif name not in _NOT_STORED and (name != "held_out_seed" or value is not None):
            values[name] = _plain_value(value, is_path=name in _PATHS)
    return values


def _function_name(given: Any) -> str:
    if isinstance(given, str):
        return str(Path(given).expanduser().absolute()) if ":" in given.partition(",")[0] else given
    return f"<{getattr(given, '__name__', type(given).__name__)} in memory>"


def _plain_value(value: Any, *, is_path: bool) -> Any:
    if isinstance(value, tuple):
        return [_plain_value(item, is_path=is_path) for item in value]
    if isinstance(value, dict):
        return {str(key): list(to) if isinstance(to, list | tuple | range) else str(to) for key, to in value.items()}
    if isinstance(value, str | os.PathLike):
        local = is_path and value not in ("auto", "oasst") and (Path(value).exists() or "*" in str(value))
        return str(Path(value).absolute()) if local else str(value)
    if value is None or isinstance(value, int | float):
        return value
    return getattr(value, "name_or_path", None) or f"<{type(value).__name__} in memory>"
