"""Turns training options into a workload, with the ways of sharding that they allow."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.machine.group import Group
from shardwise.model.edits import dropout_rates
from shardwise.model.structure import Structure
from shardwise.options.deepspeed import ZeroSection, read_file, zero_section
from shardwise.options.training import TrainOptions
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import DDP, FSDP, FSDP_OFFLOADED, SINGLE, Sharding
from shardwise.planning.workloads.training import Training
from shardwise.runtime.root import Root

_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size", "prefetch_bucket_size")


def zero_settings(options: TrainOptions, structure: Structure) -> ZeroSection:
    """The file's ZeRO settings, or else stage 2, with every size that the plan bills filled in.

    Open buckets follow the model's width, as in transformers, because DeepSpeed's defaults take gigabytes.
    """
    zero = zero_section(read_file(options.deepspeed)) if options.deepspeed else ZeroSection(2)
    width, trained = structure.width, sum(weight.count for weight in structure.weights if weight.trained)
    usual = {"param_persistence_threshold": 10 * width, "overlap_comm": zero.stage == 3}
    passed = dict.fromkeys(_BUCKETS, width * width) | usual | zero.passed
    # DeepSpeed allocates a bucket whole, however little can go in it. It needs sizes that are even and not zero.
    for name in ("reduce_bucket_size", "allgather_bucket_size"):
        size = max(min(passed[name], trained), 1)
        passed[name] = size + size % 2
    outside = sum(weight.count for unit in structure.units if not unit.gathered_alone for weight in unit.weights)
    largest_block = max((sum(weight.count for weight in unit.weights) for unit in structure.blocks), default=0)
    # Each module that runs prefetches another bucket, so only this limit keeps DeepSpeed from gathering the model.
    live = _persistent(passed, structure) + outside + largest_block
    passed["max_live_parameters"] = min(passed.get("max_live_parameters", live), live)
    return replace(zero, passed=passed)


def _persistent(passed: Mapping[str, Any], structure: Structure) -> int:
    """How many numbers are in the small weights that ZeRO-3 keeps whole."""
    small = sum(weight.count for weight in structure.weights if weight.count <= passed["param_persistence_threshold"])
    return int(min(small, passed.get("model_persistence_threshold", small)))


def _zero_sharding(zero: ZeroSection, structure: Structure) -> Sharding:
    passed = zero.passed
    offloaded = ("weights",) * zero.offloads("offload_param")
    offloaded += ("gradients", "optimizer") * zero.offloads("offload_optimizer")
    if zero.stage < 3:  # overlapping takes a second bucket
        numbers = passed["reduce_bucket_size"] * (1 + passed["overlap_comm"])
    else:
        live = passed["max_live_parameters"] if passed["prefetch_bucket_size"] else 0
        live += max(weight.count for weight in structure.weights) * (live > 0)  # the last prefetch may overshoot
        numbers = passed["reduce_bucket_size"] + min(max(live, _persistent(passed, structure)), structure.parameters)
    return Sharding("deepspeed", zero.stage, offloaded, FLOAT * numbers)


def shardings(options: TrainOptions, group: Group, root: Root) -> tuple[Sharding, ...]:
    """The ways of sharding that the plan may choose from."""
    if options.strategy == "deepspeed":
        zero = zero_settings(options, root.structure)
        chosen: tuple[Sharding, ...] = (_zero_sharding(zero, root.structure) if zero.stage else DDP,)
    else:
        chosen = {"auto": (DDP, FSDP, FSDP_OFFLOADED), "ddp": (DDP,), "fsdp": (FSDP, FSDP_OFFLOADED)}[options.strategy]
    if group.size == 1 and not (options.strategy == "deepspeed" and chosen != (DDP,)):
        return (SINGLE,)
    if any(weight.packed_bytes for weight in root.structure.weights):
        if options.strategy not in ("auto", "ddp"):
            raise ShardwiseError(f"--strategy {options.strategy} cannot hold a quantised base. Use --strategy ddp.")
        return (DDP,)
    skips_blocks = any(rate for name, rate in dropout_rates(root.model.config).items() if name.endswith("layerdrop"))
    if options.samples or options.metric:  # they generate from whole weights
        return (DDP,)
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
    """A step has this many `examples`. `longest` holds the lengths of the longest input and target."""
    together = 2 if options.needs.learns_from == "pairs" else 1
    sequences = options.num_generations if options.samples else together
    if options.samples:
        new = options.max_completion_length
        longest = (longest[0], new) if root.structure.is_encoder_decoder else (longest[0] - 1 + new,) * 2
    length = max(longest)
    switch = {"auto": None, "on": True, "off": False, True: True, False: False}[options.gradient_checkpointing]
    if options.tile_tokens and switch is False:
        raise ShardwiseError("Tiles are recomputed in backward.\nLeave out --gradient-checkpointing or --tile-tokens.")
    if options.tile_tokens and not root.fast.tiles:
        raise ShardwiseError(f"The blocks of {type(root.model).__name__} cannot be tiled.\nLeave out --tile-tokens.")
    return Training(
        length=length,
        tokens=-(-examples // group.size) * sequences * length,
        optimizer=options.optimizer,
        checkpointing=switch,
        micro_batch_tokens=options.micro_batch_tokens,
        tile_tokens=options.tile_tokens,
        lora=options.lora_rank > 0,
        length_shares=(longest[0] / length, longest[1] / length),
        processes=group.size,
        shardings=shardings(options, group, root),
        folder=options.working_folder,
        together=together,
    )
