"""Turns a DeepSpeed config file's settings into our options, unless they contradict those given."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, FiniteFloat

from shardwise.errors import ShardwiseError
from shardwise.options.base import Count, as_dtype_name, flag
from shardwise.options.deepspeed_file import KEYS, DeepSpeedFile, is_open, read_file
from shardwise.options.training import OptimizerOptions
from shardwise.options.zero import SECTION, zero_section

logger = logging.getLogger(__name__)

_AUTOCAST, _AUTOCAST_DTYPE = "torch_autocast.enabled", "torch_autocast.dtype"
_BATCH_FACTORS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_BETAS, _DECOUPLED_DECAY = "optimizer.params.betas", "optimizer.params.adam_w_mode"
_Beta = Annotated[FiniteFloat | None, BeforeValidator(lambda value: None if is_open(value) else value)]
_USED = {*_BATCH_FACTORS, _AUTOCAST, _AUTOCAST_DTYPE, _BETAS, _DECOUPLED_DECAY}.union(
    KEYS["same_as"], KEYS["choices"], KEYS["precisions"], KEYS["fixed"]
)


def batch_factors(path: str) -> dict[str, int]:
    """Returns the factors that the file sets, under the names of the options that mean the same."""
    file, names = read_file(path), ("per_device_train_batch_size", "gradient_accumulation_steps")
    return {name: factor for name, key in zip(names, _BATCH_FACTORS, strict=True) if (factor := file.get(key, Count))}


def with_config(values: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """Returns the options, with those that the file decides. One note names the keys that have no effect."""
    merged = dict(values)
    if merged.get("strategy", "auto") not in ("auto", "deepspeed"):
        raise ShardwiseError(f"--deepspeed contradicts --strategy {merged['strategy']}. Drop one of them.")
    file = read_file(str(values["deepspeed"]))
    steps = "scheduler.params.total_num_steps"
    if steps in file.settings and "num_train_epochs" in merged and not merged.get("max_steps"):
        raise ShardwiseError(f'{file.path} sets {steps}, and this run counts epochs. Make it "auto".')
    for key, option, value in _implied(file, processes):
        if merged.get(option) in (None, "auto"):
            merged[option] = value
        elif not _agree(merged[option], value):
            raise ShardwiseError(
                f"{file.path} sets {key}, which means {flag(option)} {value}, and this run has {merged[option]}.\n"
                'Make it "auto" in the file, or make the two agree.'
            )
    _refuse_unsupported(file, merged)
    for key in _BATCH_FACTORS:
        factor = file.get(key, Count)
        if factor and "batch_size" not in merged:
            merged["batch_size"] = factor * processes
            logger.warning("%s sets only %s, which makes --batch-size %d.", file.path, key, factor * processes)
        size = str(merged["batch_size"]) if factor else ""
        if size.isdecimal() and int(size) % (factor * processes):
            raise ShardwiseError(
                f"{file.path} sets {key} to {factor}, which on {processes} processes cannot make "
                f'--batch-size {size}. Make it "auto" in the file.'
            )
    _note_unused(file)
    return merged | {"strategy": "deepspeed"}


def _implied(file: DeepSpeedFile, processes: int) -> Iterator[tuple[str, str, Any]]:
    """Yields each key of the file that decides an option, with that option and its value."""
    for key, option in KEYS["same_as"].items():
        if (value := file.get(key, OptimizerOptions.__annotations__[option])) is not None:
            yield key, option, value
    for option, beta in zip(("adam_beta1", "adam_beta2"), file.get(_BETAS, tuple[_Beta, _Beta]) or (), strict=False):
        if beta is not None:
            yield _BETAS, option, beta
    for key, choice in KEYS["choices"].items():
        if (name := file.get(key, str)) is not None:
            if name.lower() not in choice["values"]:
                raise file.refusal(key, name, f"That is not supported. Remove it, and use {flag(choice['option'])}.")
            yield key, choice["option"], choice["values"][name.lower()]
    yield from ((key, "dtype", dtype) for key, dtype in KEYS["precisions"].items() if file.get(key, bool))
    if file.get(_AUTOCAST, bool):
        yield _AUTOCAST, "dtype", _usual_spelling(file.get(_AUTOCAST_DTYPE, str) or "float16")
    if all(factors := [file.get(key, Count) for key in _BATCH_FACTORS]):
        yield " times ".join(_BATCH_FACTORS), "batch_size", math.prod(factors) * processes


def _agree(one: Any, other: Any) -> bool:
    try:
        return math.isclose(float(one), float(other))
    except (TypeError, ValueError):
        return _usual_spelling(one) == _usual_spelling(other)


def _usual_spelling(value: object) -> object:
    return KEYS["spellings"].get(name := as_dtype_name(value), name)


def _refuse_unsupported(file: DeepSpeedFile, options: Mapping[str, Any]) -> None:
    for key, accepted in KEYS["fixed"].items():
        if (value := file.get(key, type(accepted[0]))) not in (None, *accepted):
            raise file.refusal(key, value, f'Only {str(accepted[0]).lower()} is supported. Make it "auto".')
    if file.get(_DECOUPLED_DECAY, bool) is False and not _agree(options.get("weight_decay", 0), 0):
        raise file.refusal(_DECOUPLED_DECAY, False, "Weight decay is always AdamW's. Remove it.")
    for key, value in file.settings.items():
        section = key.partition(".")[0]
        if (feature := KEYS["refused"].get(section)) and key.endswith(".enabled") and file.get(key, bool):
            raise file.refusal(key, value, f"That asks for {feature}, which is not supported. Remove it.")
        if section == "sparse_attention":  # it has no switch
            raise file.refusal(key, value, "Sparse attention is not supported. Remove it.")
    autocast = file.get(_AUTOCAST, bool)  # DeepSpeed wants the other switches off beside this one
    for key, dtype in KEYS["precisions"].items():
        if file.get(key, bool) is False and options.get("dtype") == dtype and not autocast:
            raise ShardwiseError(f'{file.path} turns {key} off, and --dtype is {dtype}. Make it "auto" in the file.')


def _note_unused(file: DeepSpeedFile) -> None:
    zero = zero_section(file)
    unused = [key for key in file.settings if key not in _USED and key.partition(".")[0] != SECTION] + zero.unused
    notes = [f"These keys have no effect here: {', '.join(unused)}."] if unused else []
    if "nvme" in zero.passed.values():
        notes.append("What it offloads to nvme is kept in the host's memory instead.")
    if notes:
        logger.warning("%s: %s", file.path, " ".join(notes))
