"""Reads a DeepSpeed config file. Its settings become our options, unless they contradict those given."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError, first_line
from shardwise.options.base import flag

_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "sgd": "sgd"}
_SAME_AS = {
    "gradient_clipping": "max_grad_norm",
    "train_batch_size": "batch_size",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_FIXED = {"optimizer.params.eps": 1e-8, "optimizer.params.momentum": 0, "scheduler.params.warmup_min_lr": 0}
_SPELLINGS = {"constant": "constant_with_warmup", "adamw_torch": "adamw", "adamw_torch_fused": "adamw"}


def read_config(path: str | None) -> dict[str, Any]:
    """Without its "auto" values. With no file, ZeRO stage 2."""
    if path is None:
        return {"zero_optimization": {"stage": 2}}
    try:
        return dict(json.loads(Path(path).read_bytes(), object_hook=_decided))
    except (OSError, TypeError, ValueError) as error:
        raise ShardwiseError(f"The DeepSpeed config {path} cannot be read: {first_line(error)}. Correct it.") from error


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _decided(entries: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in entries.items() if not _is_auto(value)}
    return {key: int(value) if isinstance(value, str) and value.isdecimal() else value for key, value in kept.items()}


def _flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, f"{prefix}{key}.")
    elif not _is_auto(value):
        yield prefix.removesuffix("."), value


def _implied(config: Mapping[str, Any], processes: int, path: str) -> Iterator[tuple[str, str, Any]]:
    """Each key of the file that decides an option, with that option and its value."""
    yield from ((key, option, config[key]) for key, option in _SAME_AS.items() if key in config)
    for key, known, option in (
        ("optimizer.type", _OPTIMIZERS, "optimizer"),
        ("scheduler.type", _SCHEDULES, "lr_scheduler_type"),
    ):
        if key in config:
            value = known.get(config[key]) or known.get(str(config[key]).lower())
            if value is None:
                raise ShardwiseError(
                    f"{path} sets {key} to {config[key]}, which is not supported. Remove it, and use {flag(option)}."
                )
            yield key, option, value
    for key, only in _FIXED.items():
        if config.get(key, only) != only:
            raise ShardwiseError(f'{path} sets {key} to {config[key]}, and only {only} is supported. Make it "auto".')
    for key, dtype in (("bf16.enabled", "bfloat16"), ("fp16.enabled", "float16")):
        if config.get(key):
            yield key, "dtype", dtype
    parts = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    if all(part in config for part in parts):
        yield " times ".join(parts), "batch_size", config[parts[0]] * config[parts[1]] * processes


def _agree(one: Any, other: Any) -> bool:
    try:
        return math.isclose(float(one), float(other))
    except (TypeError, ValueError):
        return _SPELLINGS.get(str(one), str(one)) == _SPELLINGS.get(str(other), str(other))


def with_config(values: Mapping[str, Any], processes: int) -> dict[str, Any]:
    path, merged = str(values["deepspeed"]), dict(values)
    if merged.get("strategy", "auto") not in ("auto", "deepspeed"):
        raise ShardwiseError(f"--deepspeed contradicts --strategy {merged['strategy']}. Drop one of them.")
    config = dict(_flattened(read_config(path)))
    if "scheduler.params.total_num_steps" in config and "num_train_epochs" in merged and not merged.get("max_steps"):
        raise ShardwiseError(
            f'{path} sets scheduler.params.total_num_steps, and this run counts epochs. Make it "auto".'
        )
    for key, option, value in _implied(config, processes, path):
        if merged.get(option) in (None, "auto"):
            merged[option] = value
        elif not _agree(merged[option], value):
            raise ShardwiseError(
                f"{path} sets {key}, which means {flag(option)} {value}, and this run has {merged[option]}.\n"
                'Make it "auto" in the file, or make the two agree.'
            )
    for key, dtype in (("bf16.enabled", "bfloat16"), ("fp16.enabled", "float16")):
        if config.get(key) is False and merged.get("dtype") == dtype:
            raise ShardwiseError(f'{path} turns {key} off, and --dtype is {dtype}. Make it "auto" in the file.')
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        if key in config and int(merged.setdefault("batch_size", config[key] * processes)) % (config[key] * processes):
            raise ShardwiseError(
                f"{path} sets {key} to {config[key]}, which on {processes} processes cannot make "
                f'--batch-size {merged["batch_size"]}. Make it "auto" in the file.'
            )
    return merged | {"strategy": "deepspeed"}
