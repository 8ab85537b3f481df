"""Sorts the keys of a DeepSpeed file's `zero_optimization` section: passed on, left out or refused."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le
from pydantic import AfterValidator, BeforeValidator, FiniteFloat

from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.options.base import as_tuple
from shardwise.options.deepspeed_file import KEYS, DeepSpeedFile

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
