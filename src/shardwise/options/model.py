"""The options of every command that takes a model. Those that quantise it have transformers' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter
from pydantic import BeforeValidator

from shardwise.errors import ShardwiseError
from shardwise.options.base import Dtype, Given, Location, Words, as_dtype_name, as_tuple, names_of, parse
from shardwise.sizes import parse_size

_GROUPED = Parameter(group=Group("Quantisation", sort_key=9))
_ComputeDtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(as_dtype_name)]


@dataclass(frozen=True, kw_only=True)
class QuantisationOptions(Given):
    load_in_4bit: Annotated[bool, _GROUPED] = False
    """Hold the linear layers, other than the head, in 4 bits. This changes the answers a little. Default: as an
    adapter was trained."""
    load_in_8bit: Annotated[bool, _GROUPED] = False
    """The same in 8 bits."""
    quantize_experts: Annotated[bool, _GROUPED] = True
    """With 4 or 8 bits, quantise a mixture's stacked experts too, which are most of its weights."""
    bnb_4bit_quant_type: Annotated[Literal["nf4", "fp4"], _GROUPED] = "nf4"
    """The sixteen values that a 4-bit code can stand for."""
    bnb_4bit_use_double_quant: Annotated[bool, _GROUPED] = False
    """Quantise the blocks' scales too, which saves 0.37 bits a weight."""
    bnb_4bit_compute_dtype: Annotated[_ComputeDtype | None, _GROUPED] = None
    """The same as --dtype."""
    llm_int8_skip_modules: Annotated[Words, _GROUPED] = ()
    """More layers to leave as they are, in 4 bits as in 8."""


def _known(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in names_of(QuantisationOptions) if name in settings}


def known_settings(settings: Mapping[str, Any]) -> QuantisationOptions:
    """Reads what a `BitsAndBytesConfig` or an adapter saves. Experts are quantised only if it says so."""
    return parse(QuantisationOptions, {"quantize_experts": False} | _known(settings))


def spelt_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options in which a `quantization_config`, as `from_pretrained` takes, is replaced by its settings."""
    rest = dict(values)
    if config := rest.pop("quantization_config", None):
        settings = config if isinstance(config, Mapping) else config.to_dict()
        if not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
            raise ShardwiseError("quantization_config is not one of bitsandbytes'. Use load_in_4bit=True.")
        if not settings.get("load_in_4bit"):  # it fills these in for 8 bits too, where they mean nothing
            settings = {name: value for name, value in settings.items() if name != "bnb_4bit_quant_type"}
        rest = _known(settings) | rest
    return rest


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
class CacheOptions(Given):
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """Of the KV cache. auto is that of the arithmetic. int8 is smaller, and changes the answers a little."""
    offload_folder: Location | None = None
    """For what does not fit in memory. Default: $TMPDIR or /var/tmp for a KV cache, and --output-dir to train."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions(CacheOptions, ModelOptions):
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
