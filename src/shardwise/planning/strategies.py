"""From training's options to its workload, with the ways of sharding that those options allow."""

from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.model.edits import dropout_rates
from shardwise.options.deepspeed import read_config
from shardwise.options.training import TrainOptions
from shardwise.planning.sharding import DDP, FSDP, FSDP_OFFLOADED, SINGLE, Sharding
from shardwise.planning.workloads.training import Training
from shardwise.runtime.root import Root

_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")


def zero_settings(options: TrainOptions, width: int) -> dict[str, Any]:
    """Buckets that the file leaves open follow the model's width, as in transformers. DeepSpeed's take gigabytes."""
    given: dict[str, Any] = read_config(options.deepspeed).get("zero_optimization", {})
    return dict.fromkeys(_BUCKETS, width * width) | {"stage3_param_persistence_threshold": 10 * width} | given


def shardings(options: TrainOptions, group: Group, root: Root) -> tuple[Sharding, ...]:
    """Those that the options leave the plan to choose from."""
    if options.strategy == "deepspeed":
        zero = zero_settings(options, root.structure.width)
        stage = zero.get("stage", 0)
        offload = zero.get("offload_optimizer", {}).get("device", "none") != "none" or zero.get("cpu_offload", False)
        buffers = 4 * sum(int(float(zero[name])) for name in _BUCKETS[: 1 + (stage == 3) * 2])
        chosen: tuple[Sharding, ...] = (Sharding("deepspeed", stage, offload, buffers) if stage else DDP,)
    else:
        chosen = {"auto": (DDP, FSDP, FSDP_OFFLOADED), "ddp": (DDP,), "fsdp": (FSDP, FSDP_OFFLOADED)}[options.strategy]
    if group.size == 1 and not (options.strategy == "deepspeed" and chosen != (DDP,)):
        return (SINGLE,)
    if any(weight.packed_bytes for weight in root.structure.weights):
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
        length_shares=(longest[0] / length, longest[1] / length),
        processes=group.size,
        shardings=shardings(options, group, root),
    )
