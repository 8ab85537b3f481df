"""The options of every command that takes a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BeforeValidator

from shardwise.errors import ShardwiseError
from shardwise.options.base import Dtype, Location, as_tuple
from shardwise.options.quantisation import QuantisationOptions
from shardwise.sizes import parse_size


def _as_pairs(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return () if value is None else (str(value),)
    return [f"{name}={each}" for name, each in value.items()] if isinstance(value, Mapping) else as_tuple(value)


def _check_pair(pair: object) -> object:
    for budget in str(pair).split(","):
        if "=" not in budget:
            size = budget.strip() if budget.strip()[:1].isdigit() else "4GiB"
            raise ValueError(f"Write each budget as DEVICE=SIZE, such as cpu={size} or cuda:0={size}")
    return pair


@dataclass(frozen=True, kw_only=True)
class ModelOptions(QuantisationOptions):
    tokenizer: Location | None = None
    """A folder or hub name to take the tokenizer from. Default: the model's."""
    src_lang: str | None = None
    """The sources' language for a multilingual translation model, such as eng_Latn. Default: the tokenizer's."""
    tgt_lang: str | None = None
    """The targets' language, from whose code generation starts. Default: the model's."""
    revision: str | None = None
    """A branch, tag or commit on the hub. Default: main."""
    gguf_file: Annotated[Location | None, Parameter(metavar="NAME")] = None
    """The GGUF file to take from a folder or repository that has several, or other weights too."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    device: Annotated[str, BeforeValidator(str)] | None = None
    """Use only this device for arithmetic: cpu, cuda:1, mps. Default: every accelerator that can run the model."""
    dtype: Dtype = "auto"
    """The precision of the arithmetic. auto is bfloat16 on a GPU that has it, and otherwise float32."""
    max_memory: Annotated[
        tuple[Annotated[str, BeforeValidator(_check_pair)], ...],
        BeforeValidator(_as_pairs),
        Parameter(metavar="DEVICE=SIZE"),
    ] = ()
    """A budget: cpu=4GiB, cuda:0=20GiB, 0=20GB, or disk=9GiB for working files. Repeatable. Default: what is free."""
    device_map: Annotated[Any, Parameter(metavar="auto|FILE")] = "auto"
    """A JSON file with an Accelerate or parallelize() map, or auto to plan one."""

    def budgets(self) -> dict[str, str | int]:
        """Returns the budgets of memory, by the devices' names as they were given."""
        return {name: size for name, size in self._sizes().items() if name != "disk"}

    def disk_budget(self) -> int | None:
        """Returns the most that the working files of this machine's processes may take."""
        return self._sizes().get("disk")

    def _sizes(self) -> dict[str, int]:
        pairs = (pair.split("=", 1) for joined in self.max_memory for pair in joined.split(","))
        return {name.strip().lower(): parse_size(size) for name, size in pairs}


@dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelOptions):
    """The options of `load`, and of the commands that answer prompts."""

    lora_modules: Annotated[tuple[str, ...], BeforeValidator(_as_pairs), Parameter(metavar="NAME=PATH")] = ()
    """A LoRA adapter that shares this base, and that --adapter or a row picks by its name. Repeatable."""
    prefix_cache_folder: Annotated[Path | None, Parameter(metavar="DIR")] = None
    """Keep prefixes here between runs, within --max-memory disk=SIZE. They reveal the prompts. Default: off."""

    def __post_init__(self) -> None:
        if len(self.adapters()) < len(self.lora_modules) or not all(map(all, self.adapters().items())):
            raise ShardwiseError("Write each of --lora-modules as NAME=PATH, and give each a name of its own.")

    def adapters(self) -> dict[str, str]:
        """Returns each adapter's path, in the order of their names."""
        return dict(sorted(pair.partition("=")[::2] for pair in self.lora_modules))
