"""The several tensors under which transformers stores one matrix that bitsandbytes quantised."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from shardwise.formats.bitsandbytes.scheme import NESTED_BLOCK, Scheme, Tables
from shardwise.formats.bitsandbytes.source import Quantised
from shardwise.formats.method import Layer, Method, Settings, Tensors
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import Computed, MemoryTensor, TensorSource

_STATE = ".quant_state.bitsandbytes__"
_ENDINGS = {"codes": "", "scales": ".absmax", "nested": ".nested_absmax"}


class Bitsandbytes(Method):
    """Its tensors describe themselves, so the settings serve only to plan without them."""

    name = "bitsandbytes"

    def __init__(self, settings: Settings) -> None:
        nested = NESTED_BLOCK * bool(settings.get("bnb_4bit_use_double_quant"))
        four_bits = Scheme(settings.get("bnb_4bit_quant_type", "fp4"), nested_block=nested)
        self._scheme = Scheme("int8") if settings.get("load_in_8bit") else four_bits
        self._skipped = settings.get("llm_int8_skip_modules")

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        if key.endswith(".SCB"):
            return key.removesuffix("SCB") + "weight"
        return key.partition(_STATE)[0] if _STATE in key else None

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        for kind in ("nf4", "fp4"):
            if key + _STATE + kind in tensors:
                return _four_bits(tensors, key + _STATE + kind)
        if (order := tensors.pop(f"{key}_format", None)) and order.read().any():
            raise ValueError("its rows are in an old GPU's order")
        parts = {"codes": tensors.pop(key), "scales": tensors.pop(key.removesuffix("weight") + "SCB")}
        return Quantised(parts["codes"].shape, Scheme("int8"), parts)

    def declared(self, layer: Layer) -> TensorSource | None:
        if layer.kind != "linear" or layer.is_listed(self._skipped):
            return None
        scheme = self._scheme
        tables = Tables(torch.zeros(16), torch.zeros(256) if scheme.nested_block else None)
        return Quantised(layer.shape, scheme, None, tables if scheme.bits == 4 else None)


def _four_bits(tensors: dict[str, TensorSource], state_key: str) -> Quantised:
    name = state_key.partition(_STATE)[0]
    state = json.loads(tensors.pop(state_key).read().numpy().tobytes())
    scheme = Scheme(state["quant_type"], state["blocksize"], state.get("nested_blocksize", 0))
    rows, inputs = state["shape"]
    nested = tensors.pop(f"{name}.nested_quant_map").read(torch.float32) if scheme.nested_block else None
    tables = Tables(tensors.pop(f"{name}.quant_map").read(torch.float32), nested, state.get("nested_offset", 0.0))
    parts = {part: tensors.pop(name + _ENDINGS[part]) for part in scheme.parts(inputs)}
    return Quantised((rows, inputs), scheme, parts, tables)


def apart(tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """The reverse of reading. Each matrix is quantised when its first part is read, and only the latest is kept."""
    held = lru_cache(1)(lambda source: source.held("cpu"))
    stored: dict[str, TensorSource] = {}
    for key, source in tensors.items():
        stored |= _parts(key, source, partial(held, source)) if isinstance(source, Quantised) else {key: source}
    return stored


def _parts(key: str, source: Quantised, held: Callable[[], PackedSource]) -> dict[str, TensorSource]:
    def part(name: str, *shape: int) -> TensorSource:
        return Computed(shape, source.parts[name].dtype, lambda: held().parts[name].source.read().view(shape), 0)

    scheme, tables, (rows, inputs) = source.scheme, source.tables, source.shape
    if tables is None:
        return {key: part("codes", rows, inputs), key.removesuffix("weight") + "SCB": part("scales", rows)}
    stored = {
        key + _ENDINGS[name]: part(name, each.source.length, *[1] * (name == "codes"))
        for name, each in source.parts.items()
    }
    state = {"quant_type": scheme.kind, "blocksize": scheme.block, "dtype": "float32", "shape": source.shape}
    small: dict[str, Tensor] = {".quant_map": tables.codes}
    if tables.scales is not None:
        state |= {"nested_blocksize": scheme.nested_block, "nested_dtype": "float32", "nested_offset": tables.offset}
        small[".nested_quant_map"] = tables.scales
    small[_STATE + scheme.kind] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return stored | {key + ending: MemoryTensor(tensor) for ending, tensor in small.items()}
