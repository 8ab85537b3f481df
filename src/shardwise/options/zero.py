"""Sorts the keys of a DeepSpeed file's `zero_optimization` section: passed on, left out or refused.

Only keys that the tests compare with a one-process run ever reach DeepSpeed.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le
from pydantic import AfterValidator, BeforeValidator, FiniteFloat

from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.options.base import as_tuple
from shardwise.options.deepspeed_file import DeepSpeedFile

SECTION = "zero_optimization"

_Stage = Annotated[int, Ge(0), Le(3)]
_Size = Annotated[FiniteFloat, Ge(0), AfterValidator(int)]  # files write 5e8
_Device = Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(lambda name: str(name).strip().lower())]
_Names = Annotated[tuple[str, ...], BeforeValidator(as_tuple)]
_ANY, _BELOW_3, _ONLY_3 = (1, 2, 3), (1, 2), (3,)

PASSED: dict[str, tuple[Any, tuple[int, ...]]] = {
    "allgather_bucket_size": (_Size, _BELOW_3),
    "contiguous_gradients": (bool, _ANY),
    "leaf_module.classes": (_Names, _ONLY_3),
    "leaf_module.name_suffixes": (_Names, _ONLY_3),
    "leaf_module.names": (_Names, _ONLY_3),
    "max_live_parameters": (_Size, _ONLY_3),
    "model_persistence_threshold": (_Size, _ONLY_3),
    "offload_optimizer.device": (_Device, _ANY),
    "offload_param.device": (_Device, _ONLY_3),
    "overlap_comm": (bool, _ANY),
    "param_persistence_threshold": (_Size, _ONLY_3),
    "prefetch_bucket_size": (_Size, _ONLY_3),
    "reduce_bucket_size": (_Size, _ANY),
    "reduce_scatter": (bool, _ANY),
    "sub_group_size": (_Size, _ONLY_3),
}
"""Holds each key's type, and the stages that use it."""

_ROUNDS = "It rounds what the processes exchange, so the result would not be one process's."
REFUSED = {
    "zero_quantized_gradients": (_ROUNDS, _ONLY_3),
    "zero_quantized_nontrainable_weights": (_ROUNDS, _ONLY_3),
    "zero_quantized_weights": (_ROUNDS, _ONLY_3),
    "zenflow": ("ZenFlow delays most updates, so the result would not be one process's.", _ANY),
}
"""Holds the reason, and the stages at which the key does harm if it is on."""

LEFT_OUT = frozenset(
    {
        # With this, DeepSpeed maps names to the wrong parts of its flat buffers, and wrong tensors are saved.
        "round_robin_gradients",
        # This keeps gathered weights from forward to backward, and no plan bills them.
        "max_reuse_distance",
        # torch rounds pinned blocks up to a power of two, which can double the host's memory.
        *("cpu_offload_use_pin_memory", "offload_optimizer.pin_memory", "offload_param.pin_memory"),
        # Checkpoints and the saved model are ours.
        *("elastic_checkpoint", "load_from_fp32_weights", "pipeline_loading_checkpoint"),
        *("gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save"),
        # These tune offloading to NVMe, for which we use the host's memory.
        *(f"offload_param.{key}" for key in ("buffer_count", "buffer_size", "max_in_cpu", "nvme_path")),
        *(f"offload_optimizer.{key}" for key in ("buffer_count", "fast_init", "nvme_path")),
        *("offload_optimizer.pipeline_read", "offload_optimizer.pipeline_write", "save_muon_momentum_buffer_in_memory"),
        # These change only speed, memory or logs.
        *("offload_optimizer.cpuadam_cores_perc", "offload_optimizer.ratio", "offload_optimizer.super_offload"),
        *("allgather_partitions", "allgather_sequential", "compute_grad_norm", "enable_sanity_checks"),
        *("ignore_unused_parameters", "legacy_stage1", "log_trace_cache_warnings", "memory_efficient_linear"),
        *("module_granularity_threshold", "override_module_apply", "parameter_alignment", "reflow"),
        *("retain_gpu_grad_partition_until_step", "use_all_reduce_for_fetch_params"),
        *("use_multi_rank_bucket_allreduce", "zero_hpz_partition_size"),
    }
)
"""These keys do not change what is learned, and DeepSpeed is not given them."""

OLD_SWITCHES = {"cpu_offload": "offload_optimizer.device", "cpu_offload_param": "offload_param.device"}
_ALIAS_PREFIX = "stage3_"


@dataclass(frozen=True)
class ZeroSection:
    stage: int
    passed: dict[str, Any] = field(default_factory=dict)
    """Holds the values for DeepSpeed, by the keys of `PASSED`."""
    unused: tuple[str, ...] = ()
    """Lists the keys that have no effect, as the file spells them."""

    def offloads(self, section: Literal["offload_optimizer", "offload_param"]) -> bool:
        return bool(self.passed.get(f"{section}.device", "none") != "none")


def zero_section(file: DeepSpeedFile) -> ZeroSection:
    if isinstance(switch := file.settings.get(SECTION), bool):  # the format of DeepSpeed's first releases
        return ZeroSection(int(switch))
    section = ZeroSection(file.get(f"{SECTION}.stage", _Stage) or 0)
    for spelt in file.settings:
        if spelt.startswith(f"{SECTION}.") and spelt != f"{SECTION}.stage":
            setting = _passed(file, spelt, section.stage) if section.stage else None
            if setting is None:
                section = replace(section, unused=(*section.unused, spelt))
            elif section.passed.setdefault(*setting) != setting[1]:
                raise file.refusal(spelt, file.settings[spelt], "Another spelling of that key disagrees. Remove one.")
    return section


def _passed(file: DeepSpeedFile, spelt: str, stage: int) -> tuple[str, Any] | None:
    """Returns the key and value for DeepSpeed, or None if the setting is left out."""
    key, value = spelt.removeprefix(f"{SECTION}.").removeprefix(_ALIAS_PREFIX), file.settings[spelt]
    first = key.partition(".")[0]
    if key in OLD_SWITCHES:
        applies = stage in PASSED[OLD_SWITCHES[key]][1] and file.get(spelt, bool)
        return (OLD_SWITCHES[key], "cpu") if applies else None
    if first in REFUSED:
        reason, stages = REFUSED[first]
        if stage in stages and (key != first or file.get(spelt, bool)):
            raise file.refusal(spelt, value, f"{reason} Remove {first}.")
        return None
    if key in PASSED:
        kind, stages = PASSED[key]
        return (key, file.get(spelt, kind)) if stage in stages else None
    if key in LEFT_OUT or first in LEFT_OUT:
        return None
    if any(known.startswith(f"{key}.") for known in PASSED):
        raise file.refusal(spelt, value, "It must be a section in braces. Correct it.")
    nearest = did_you_mean(key, [*PASSED, *REFUSED, *LEFT_OUT, *OLD_SWITCHES, "stage"])
    raise ShardwiseError(f"{file.path} sets {spelt}, which is not a key of DeepSpeed's.{nearest} Correct or remove it.")
