"""Reads a DeepSpeed config file, and turns its settings into our options unless they contradict those given."""

import json
import logging
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le
from pydantic import AfterValidator, BeforeValidator, FiniteFloat, TypeAdapter, ValidationError

from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.options.base import Count, as_dtype_name, as_tuple, flag
from shardwise.options.files import json_file
from shardwise.options.training import OptimizerOptions

logger = logging.getLogger(__name__)

KEYS = tomllib.loads(Path(__file__).with_name("deepspeed_keys.toml").read_text())
SECTION = "zero_optimization"
PASSED, REFUSED, LEFT_OUT, OLD_SWITCHES = (
    KEYS["zero"][name] for name in ("passed", "refused", "left_out", "old_switches")
)
_KINDS = {
    "switch": bool,
    "size": Annotated[FiniteFloat, Ge(0), AfterValidator(int)],  # files write 5e8
    "device": Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(lambda name: str(name).strip().lower())],
    "names": Annotated[tuple[str, ...], BeforeValidator(as_tuple)],
}
_AUTOCAST, _AUTOCAST_DTYPE = "torch_autocast.enabled", "torch_autocast.dtype"
_BATCH_FACTORS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_BETAS, _DECOUPLED_DECAY = "optimizer.params.betas", "optimizer.params.adam_w_mode"
_Beta = Annotated[FiniteFloat | None, BeforeValidator(lambda value: None if is_open(value) else value)]
_USED = {*_BATCH_FACTORS, _AUTOCAST, _AUTOCAST_DTYPE, _BETAS, _DECOUPLED_DECAY}.union(
    KEYS["same_as"], KEYS["choices"], KEYS["precisions"], KEYS["fixed"]
)


@dataclass(frozen=True)
class DeepSpeedFile:
    path: str
    settings: dict[str, Any]
    """The keys are such as `optimizer.params.lr`. Values that are null or "auto" are left out."""

    def get(self, key: str, kind: Any) -> Any:
        """Returns the value as this type, or None if the file leaves it open."""
        for found, value in self.settings.items():
            if key.startswith(f"{found}."):
                raise self.refusal(found, value, "It must be a section in braces. Correct it.")
            if found.startswith(f"{key}."):
                raise ShardwiseError(f"{self.path} makes {key} a section, and it must be one value. Correct it.")
        if key not in self.settings:
            return None
        try:
            return TypeAdapter(kind).validate_python(self.settings[key])
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise self.refusal(key, self.settings[key], f'{reason}. Correct it, or make it "auto".') from None

    def refusal(self, key: str, value: Any, reason: str) -> ShardwiseError:
        return ShardwiseError(f"{self.path} sets {key} to {json.dumps(value)[:60]}. {reason}")


def read_file(path: str) -> DeepSpeedFile:
    with json_file(Path(path), "DeepSpeed config", "Correct it.", pairs_hook=_without_repeats) as config:
        if not isinstance(config, dict):
            raise ValueError("it must be one JSON object, in braces")
        return DeepSpeedFile(path, dict(_flattened(config)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if section.setdefault(key, value) is not value and section[key] != value:
            raise ValueError(f"it gives {key} two values")
    return section


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif not is_open(value):
            yield prefix + key, value


def is_open(value: object) -> bool:
    """Says whether a value leaves the choice to us."""
    return value is None or (isinstance(value, str) and value.strip().lower() == "auto")


@dataclass(frozen=True)
class ZeroSection:
    stage: int
    passed: dict[str, Any] = field(default_factory=dict)
    """Holds the values for DeepSpeed, by the keys of `PASSED`."""
    unused: list[str] = field(default_factory=list)
    """Lists the keys that have no effect, as the file spells them."""

    def offloads(self, section: Literal["offload_optimizer", "offload_param"]) -> bool:
        return bool(self.passed.get(f"{section}.device", "none") != "none")


def zero_section(file: DeepSpeedFile) -> ZeroSection:
    if isinstance(switch := file.settings.get(SECTION), bool):  # the format of DeepSpeed's first releases
        return ZeroSection(int(switch))
    section = ZeroSection(file.get(f"{SECTION}.stage", Annotated[int, Ge(0), Le(3)]) or 0)
    for spelt in file.settings:
        if spelt.startswith(f"{SECTION}.") and spelt != f"{SECTION}.stage":
            setting = _passed(file, spelt, section.stage) if section.stage else None
            if setting is None:
                section.unused.append(spelt.removeprefix(f"{SECTION}."))
            elif section.passed.setdefault(*setting) != setting[1]:
                raise file.refusal(spelt, file.settings[spelt], "Another spelling of that key disagrees. Remove one.")
    return section


def _passed(file: DeepSpeedFile, spelt: str, stage: int) -> tuple[str, Any] | None:
    """Returns the key and value for DeepSpeed, or None if the setting is left out."""
    key, value = spelt.removeprefix(f"{SECTION}.").removeprefix("stage3_"), file.settings[spelt]
    first = key.partition(".")[0]
    if key in OLD_SWITCHES:
        applies = stage in PASSED[OLD_SWITCHES[key]]["stages"] and file.get(spelt, bool)
        return (OLD_SWITCHES[key], "cpu") if applies else None
    if refused := REFUSED.get(first):
        if stage in refused["stages"] and (key != first or file.get(spelt, bool)):
            harm = f"{refused['reason']}, so the result would not be one process's."
            raise file.refusal(spelt, value, f"{harm} Remove {first}.")
        return None
    if passed := PASSED.get(key):
        return (key, file.get(spelt, _KINDS[passed["kind"]])) if stage in passed["stages"] else None
    if key in LEFT_OUT or first in LEFT_OUT:
        return None
    if any(known.startswith(f"{key}.") for known in PASSED):
        raise file.refusal(spelt, value, "It must be a section in braces. Correct it.")
    nearest = did_you_mean(key, [*PASSED, *REFUSED, *LEFT_OUT, *OLD_SWITCHES, "stage"])
    raise ShardwiseError(f"{file.path} sets {spelt}, which is not a key of DeepSpeed's.{nearest} Correct or remove it.")


def batch_factors(path: str) -> list[int | None]:
    """Returns the examples for each device and the accumulation steps, where the file sets them."""
    return [read_file(path).get(key, Count) for key in _BATCH_FACTORS]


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
