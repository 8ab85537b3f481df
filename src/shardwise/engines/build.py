"""Builds the engine that a plan chose."""

from collections.abc import Mapping
from typing import Any

from shardwise.engines.base import Engine
from shardwise.engines.heap import trim_heap_between_blocks
from shardwise.engines.recompute import checkpoint_blocks, checkpoint_other_layers
from shardwise.engines.single import SingleProcessEngine
from shardwise.group import Group
from shardwise.layouts.apply import Layout
from shardwise.machine.allocator import tune_allocator
from shardwise.machine.devices import HOST, current_device
from shardwise.machine.process import hold
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.strategies import zero_settings
from shardwise.runtime.root import Root


def build_engine(root: Root, sources: Mapping[str, Any], plan: Plan, options: TrainOptions, group: Group) -> Engine:
    """Reads the weights, and lays them out as the plan says."""
    if plan.settings.checkpointing:
        checkpoint_blocks(root)
    elif root.autocast_dtype or plan.settings.sharding.stage == 3 or options.lora_rank:  # weights may be copied
        checkpoint_other_layers(root, gathered=plan.settings.sharding.stage == 3)
    hold(current_device(plan.first_device))
    tune_allocator(frugal=True)
    engine = _engine(root, sources, plan, options, group)
    tune_allocator(frugal=plan.frugal, training=True)
    if not plan.frugal and plan.first_device == HOST:
        trim_heap_between_blocks(root, plan, group)
    return engine


def _engine(root: Root, sources: Mapping[str, Any], plan: Plan, options: TrainOptions, group: Group) -> Engine:
    """Each engine is imported only if used, as some take seconds."""
    name = plan.settings.sharding.engine
    if name == "fsdp":
        from shardwise.engines.fsdp import FsdpEngine

        return FsdpEngine(root, sources, plan, options, group)
    if name == "deepspeed":
        from shardwise.engines.zero import ZeroEngine

        return ZeroEngine(root, sources, plan, options, group, zero_settings(options, root.structure))
    layout = Layout(root, sources)
    layout.apply(plan)
    if name == "ddp":
        from shardwise.engines.ddp import DdpEngine

        return DdpEngine(root, layout.context, plan.settings.limit, options, group)
    return SingleProcessEngine(root, layout.context, plan.settings, options)
