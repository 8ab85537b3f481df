"""From a model's name and options to everything that planning needs, without reading a weight."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwise import hardware
from shardwise.checkpoint.folder import ModelFolder
from shardwise.checkpoint.packed import bitsandbytes
from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.hardware import HOST, Hardware
from shardwise.model.adapters import merged, read_adapter, training_quantisation
from shardwise.model.assembly import free_dropped_models
from shardwise.model.blueprint import Blueprint, from_model
from shardwise.model.internals import Tokenizer
from shardwise.model.quantising import flags_for, quantised, scheme_of
from shardwise.model.resolving import resolve
from shardwise.model.tokenizer import load_tokenizer
from shardwise.options.base import parse
from shardwise.options.model import ModelOptions
from shardwise.options.quantisation import spelt_out
from shardwise.planning.device_map import read_device_map
from shardwise.planning.plan import DISK

logger = logging.getLogger(__name__)


def model_options(values: Mapping[str, Any]) -> tuple[ModelOptions, Tokenizer | None]:
    """The options, and apart from them a tokenizer that the caller built."""
    values = spelt_out(values)
    tokenizer = values.get("tokenizer")
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        return parse(ModelOptions, values), None
    return parse(ModelOptions, {**values, "tokenizer": None}), tokenizer


@dataclass(frozen=True)
class Opened:
    blueprint: Blueprint
    tokenizer: Tokenizer
    folders: Sequence[ModelFolder]
    """Those that the weights are read from."""


def open_model(
    model: Any,
    options: ModelOptions,
    tokenizer: Tokenizer | None = None,
    *,
    weights: bool = True,
    quantise: bool = True,
) -> Opened:
    free_dropped_models()
    hardware.follow_cpu_quota()
    # Building a model allocates each weight for a moment. In glibc's heap that can leave gigabytes of holes, which
    # later tensors would fill and never give back.
    hardware.tune_allocator(frugal=True)
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)  # noqa: PTH111 (a hub name is not a path)
        blueprint, folders = resolve(ModelFolder(name, options.revision), options.trust_remote_code, weights)
        holders = [folder for folder in folders[:-1] if folder.find("tokenizer_config.json")] + folders[-1:]
    else:
        blueprint, folders = from_model(model), []
        holders = [ModelFolder(model.name_or_path)] if model.name_or_path else []
    if tokenizer is None:
        holders = [ModelFolder(options.tokenizer)] if options.tokenizer else holders
        if not holders:
            raise ShardwiseError("This model was built in memory, so it has no tokenizer. Pass one as tokenizer=.")
        tokenizer = load_tokenizer(holders[0].name, holders[0].revision, options.trust_remote_code)
    if quantise:
        blueprint = quantised(blueprint, options)
        _note_training(options, folders)
    if weights and scheme_of(options):
        bitsandbytes()  # now, so that the plan counts it, or its absence stops nothing half done
    return Opened(blueprint, tokenizer, folders)


def _note_training(options: ModelOptions, folders: Sequence[ModelFolder]) -> None:
    trained = training_quantisation(folders[0]) if len(folders) > 1 else None
    if trained and flags_for(trained) != flags_for(options):
        logger.warning("This adapter was trained with %s. Give that for the answers it had then.", flags_for(trained))


def with_adapter(opened: Opened, name: str) -> Opened:
    """An adapter on this base, whichever base its own config names. Its tokenizer wins if it has one."""
    folder = ModelFolder(name)
    adapter = read_adapter(folder)
    if adapter is None:
        raise ShardwiseError(f"{name} has no adapter_config.json. Give a PEFT adapter.")
    tokenizer = load_tokenizer(name) if folder.find("tokenizer_config.json") else opened.tokenizer
    return Opened(merged(opened.blueprint, adapter), tokenizer, [folder, *opened.folders])


def arithmetic_dtype(options: ModelOptions, devices: list[str]) -> torch.dtype:
    given = {options.dtype, options.bnb_4bit_compute_dtype or "auto"} - {"auto"}
    if len(given) > 1:
        raise ShardwiseError("--dtype and --bnb-4bit-compute-dtype disagree. Give one of them.")
    if given:
        dtype: torch.dtype = getattr(torch, given.pop())
        return dtype
    return torch.bfloat16 if all(map(hardware.supports_bfloat16, devices)) else torch.float32


@dataclass(frozen=True)
class Site:
    """Where a model may run: the devices, their budgets and any map that the user fixed."""

    options: ModelOptions
    stores: Mapping[str, str] | None
    group: Group
    always_trace: bool = False
    """Even for a job that plainly has room."""
    imagined: Mapping[str, int] | None = None
    """The accelerators of another machine, to plan for instead of this one."""

    @classmethod
    def of(cls, blueprint: Blueprint, options: ModelOptions, group: Group, *, always_trace: bool = False) -> "Site":
        if options.device_map in ("auto", None):
            return cls(options, None, group, always_trace)
        given = options.device_map
        if isinstance(given, torch.device | int) or re.fullmatch(r"cpu|mps|cuda(:\d+)?", str(given)):
            given = {"": given}  # as transformers reads it
        return cls(options, read_device_map(given, blueprint.skeleton(), blueprint.sources), group, always_trace)

    def survey(self) -> Hardware:
        mapped = None
        if self.stores is not None:
            mapped = [store for store in dict.fromkeys(self.stores.values()) if store not in (HOST, DISK)]
        given, group = self.options.budgets(), self.group
        alone = hardware.survey(self.options.device, given, mapped, self.imagined, group.local_size, group.local_rank)
        count = len(alone.budgets) - 1
        if 0 < count < group.local_size and (count > 1 or group.launcher_bytes):
            raise ShardwiseError(
                f"{group.local_size} processes on this machine need an accelerator each, and there are {count}.\n"
                "Lower --processes, or use --device cpu."
            )
        # All plan from the same figures, so that they choose the same plan.
        runtime, budgets = max(group.gather(alone.runtime)), dict(alone.budgets)
        if HOST not in map(hardware.device_name, given):
            budgets[HOST] += (group.local_size - 1) * runtime + group.launcher_bytes
        least = [min(sizes) for sizes in zip(*group.gather(list(budgets.values())), strict=True)]
        budgets = dict(zip(budgets, least, strict=True))
        return Hardware(budgets, runtime, {}, group.local_size, group.local_rank, group.launcher_bytes)
