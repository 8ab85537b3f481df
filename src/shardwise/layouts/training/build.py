"""Builds the trainer that a plan chose."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from shardwise.layouts.apply import LoadedModel
from shardwise.layouts.offload import Workspace
from shardwise.layouts.self_check import check_device_kernels
from shardwise.layouts.training.offloaded import OffloadedTrainer
from shardwise.layouts.training.recompute import BlockInputs, checkpoint_blocks, checkpoint_other_layers
from shardwise.layouts.training.single import SingleProcessTrainer
from shardwise.machine.allocator import release_memory, tune_allocator
from shardwise.machine.capabilities import current_device
from shardwise.machine.devices import HOST
from shardwise.machine.group import Group
from shardwise.machine.process import hold
from shardwise.options.base import flag, names_of
from shardwise.options.training import OptimizerOptions, SpeedOptions, TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workloads.training_costs import staging_bytes
from shardwise.runtime.root import Root
from shardwise.runtime.trainer import Trainer


@contextmanager
def open_trainer(model: LoadedModel, plan: Plan, options: TrainOptions, group: Group) -> Iterator[Trainer]:
    """Reads the weights, and lays them out as the plan says. The end of the block frees any working file."""
    _check_same_job(plan, options, group)
    hold(current_device(plan.first_device))
    check_device_kernels(plan.first_device)
    model.enforce(plan)
    tune_allocator(release_freed=True)
    with Workspace(plan, options.working_folder, staging_bytes(model.root.structure)) as workspace:
        _set_up_recomputation(model.root, plan, options, workspace)
        trainer = _trainer(model, plan, options, group, workspace)
        tune_allocator(release_freed=plan.release_freed, training=True)
        trainer.reuses_buffers = plan.release_freed and plan.first_device == HOST
        if not plan.release_freed and plan.first_device == HOST:
            _trim_heap_between_blocks(model.root, plan, group)
        yield trainer


def _check_same_job(plan: Plan, options: TrainOptions, group: Group) -> None:
    """Processes that differ in these would exchange the wrong tensors, wait for ever, or learn different weights."""
    numbers = [name for name in names_of(TrainOptions) if type(getattr(options, name)) in (int, float)]
    names = [name for name in (*names_of(OptimizerOptions), *numbers) if name not in names_of(SpeedOptions)]
    group.check_same({flag(name): getattr(options, name) for name in names}, "Give every machine the same command.")
    sharding, devices = plan.settings.sharding, Counter(place.computes for place in plan.places.values())
    facts = {
        "plan": plan.kind if sharding.stage else plan.strategy,
        "sharding": sharding,
        "numbers of modules on each device": list(devices.values()),
    }
    group.check_same(facts, "Give every machine the same command, with --strategy and --max-memory.")


def _set_up_recomputation(root: Root, plan: Plan, options: TrainOptions, workspace: Workspace) -> None:
    copies_weights = root.autocast_dtype or options.lora_rank or plan.settings.offloading
    if plan.settings.checkpointing:
        checkpoint_blocks(root, BlockInputs(root, plan, workspace) if plan.settings.inputs_on else None)
    elif copies_weights or plan.settings.sharding.stage == 3:
        checkpoint_other_layers(root, gathered=plan.settings.sharding.stage == 3)


def _trim_heap_between_blocks(root: Root, plan: Plan, group: Group) -> None:
    """In forward and in backward, give the holes back whenever the process nears its forecast.

    Saved activations pin the freed temporaries between them, and how much of that malloc reuses varies by model.
    """
    uses, process = plan.memory_by_use[HOST], psutil.Process()
    between_checks = uses.get("logits", 0) + uses.get("allocator", 0) // 2
    ceiling = (plan.peak_bytes[HOST] - group.launcher_bytes - between_checks) // group.local_size

    def trim(*_: Any) -> None:
        if process.memory_info().rss > ceiling:
            release_memory()

    def after_block(_block: Any, _inputs: Any, output: Any) -> None:
        trim()
        hidden = output[0] if isinstance(output, tuple | list) else output
        if getattr(hidden, "requires_grad", False):
            hidden.register_hook(trim)

    for block in {root.model.get_submodule(name) for unit in root.structure.blocks for name in unit.modules}:
        block.register_forward_hook(after_block)


def _trainer(model: LoadedModel, plan: Plan, options: TrainOptions, group: Group, workspace: Workspace) -> Trainer:
    """A distributed trainer is imported only if it is used, as that can take seconds."""
    if plan.settings.offloading:
        return OffloadedTrainer(model, plan, options, workspace)
    name = plan.settings.sharding.trainer
    if name == "fsdp":
        from shardwise.layouts.training.fsdp import FsdpTrainer

        return FsdpTrainer(model, plan, options, group)
    if name == "deepspeed":
        from shardwise.layouts.training.zero import ZeroTrainer

        return ZeroTrainer(model, plan, options, group)
    model.apply(plan)
    if name == "ddp":
        from shardwise.layouts.training.ddp import DdpTrainer

        return DdpTrainer(model.root, model.context, plan.settings.limit, options, group)
    return SingleProcessTrainer(model, plan, options)
