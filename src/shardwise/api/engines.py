"""Plans a training job, and lays the model out with the engine that the plan chose."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwise import hardware
from shardwise.api.opening import Site, arithmetic_dtype
from shardwise.api.planning import Planner
from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.layouts.alone import LoneEngine
from shardwise.layouts.checkpointing import checkpoint_blocks
from shardwise.layouts.engine import Engine
from shardwise.layouts.local import LocalLayout
from shardwise.model.assembly import assemble
from shardwise.model.blueprint import Blueprint
from shardwise.model.edits import dropout_rates
from shardwise.model.root import Root
from shardwise.options.deepspeed import read_config
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workload import DDP, FSDP, FSDP_OFFLOADED, SINGLE, Sharding, Training

_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")


def zero_settings(options: TrainOptions, width: int) -> dict[str, Any]:
    """Buckets that the file leaves open follow the model's width, as in transformers. DeepSpeed's take gigabytes."""
    given: dict[str, Any] = read_config(options.deepspeed).get("zero_optimization", {})
    return dict.fromkeys(_BUCKETS, width * width) | {"stage3_param_persistence_threshold": 10 * width} | given


def shardings(options: TrainOptions, group: Group, root: Root) -> tuple[Sharding, ...]:
    """Those that the options leave the plan to choose from."""
    if options.strategy == "deepspeed":
        zero = zero_settings(options, root.anatomy.width)
        stage = zero.get("stage", 0)
        offload = zero.get("offload_optimizer", {}).get("device", "none") != "none" or zero.get("cpu_offload", False)
        buffers = 4 * sum(int(float(zero[name])) for name in _BUCKETS[: 1 + (stage == 3) * 2])
        chosen: tuple[Sharding, ...] = (Sharding("deepspeed", stage, offload, buffers) if stage else DDP,)
    else:
        chosen = {"auto": (DDP, FSDP, FSDP_OFFLOADED), "ddp": (DDP,), "fsdp": (FSDP, FSDP_OFFLOADED)}[options.strategy]
    if group.size == 1 and not (options.strategy == "deepspeed" and chosen != (DDP,)):
        return (SINGLE,)
    if any(weight.packed_bytes for weight in root.anatomy.weights):
        if options.strategy not in ("auto", "ddp"):
            raise ShardwiseError(f"--strategy {options.strategy} cannot hold a quantised base. Use --strategy ddp.")
        return (DDP,)
    skips_blocks = any(rate for name, rate in dropout_rates(root.model.config).items() if name.endswith("layerdrop"))
    if skips_blocks or options.optimizer == "adafactor" or options.device_map not in ("auto", None):
        if DDP not in chosen:
            raise ShardwiseError(
                f"--strategy {options.strategy} cuts every weight up, which rules out Adafactor, a device map and "
                "LayerDrop.\n"
                "Use --strategy ddp, or do without them (--dropout 0 turns LayerDrop off)."
            )
        return (DDP,)
    return chosen


def workload(root: Root, options: TrainOptions, longest: tuple[int, int], examples: int, group: Group) -> Training:
    """`examples` in a step, with inputs and targets of up to these lengths."""
    length = max(longest)
    switch = {"auto": None, "on": True, "off": False, True: True, False: False}[options.gradient_checkpointing]
    return Training(
        length=length,
        tokens=-(-examples // group.size) * length,
        optimizer=options.optimizer,
        checkpointing=switch,
        micro_batch_tokens=options.micro_batch_tokens,
        lora=options.lora_rank > 0,
        sides=(longest[0] / length, longest[1] / length),
        processes=group.size,
        shardings=shardings(options, group, root),
    )


def build_engine(
    blueprint: Blueprint,
    options: TrainOptions,
    longest: tuple[int, int],
    examples: int,
    on_plan: Callable[[Plan], None],
    group: Group,
) -> tuple[Engine, Plan]:
    site = Site.of(blueprint, options, group)
    dtype = arithmetic_dtype(options, site.survey().compute)
    root = assemble(blueprint, torch.float32)
    root.autocast = None if dtype == torch.float32 else dtype
    work = workload(root, options, longest, examples, group)
    plan = Planner(blueprint, root, dtype, site).plan(work)
    on_plan(plan)
    if plan.method.checkpointing:
        checkpoint_blocks(root)
    hardware.make_current(plan.home)
    hardware.tune_allocator(frugal=True)
    engine = _engine(root, blueprint.sources, plan, options, group)
    hardware.tune_allocator(frugal=plan.frugal, training=True)
    return engine, plan


def _engine(root: Root, sources: Mapping[str, Any], plan: Plan, options: TrainOptions, group: Group) -> Engine:
    """Each engine is imported only if used, as some take seconds."""
    name = plan.method.sharding.engine
    if name == "fsdp":
        from shardwise.layouts.fsdp import FsdpEngine

        return FsdpEngine(root, sources, plan, options, group)
    if name == "deepspeed":
        from shardwise.layouts.zero import ZeroEngine

        return ZeroEngine(root, sources, plan, options, group, zero_settings(options, root.anatomy.width))
    LocalLayout(root, sources).follow(plan)
    if name == "ddp":
        from shardwise.layouts.ddp import DdpEngine

        return DdpEngine(root, plan.method.piece, options, group)
    return LoneEngine(root, plan.method, options)
