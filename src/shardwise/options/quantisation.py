"""The options that quantise a model, under transformers' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter
from pydantic import BeforeValidator

from shardwise.errors import ShardwiseError
from shardwise.options.base import Given, Words, as_dtype_name, names_of, parse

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
