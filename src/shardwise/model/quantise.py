"""Quantises a spec's linear layers, and reads and writes the settings that describe that."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.compat import Model, expert_stacks
from shardwise.errors import ShardwiseError
from shardwise.formats.bitsandbytes.source import NESTED_BLOCK, Quantised, Quantising, Scheme
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import find_structure
from shardwise.options.base import flag
from shardwise.options.model import QuantisationOptions
from shardwise.weights.derived import Converted, PlusProduct
from shardwise.weights.experts import each_expert
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import TensorSource, Transposed

logger = logging.getLogger(__name__)


def scheme_of(options: QuantisationOptions) -> Scheme | None:
    if options.load_in_4bit and options.load_in_8bit:
        raise ShardwiseError("--load-in-4bit and --load-in-8bit exclude each other. Give one.")
    if options.load_in_4bit:
        nested_block = NESTED_BLOCK if options.bnb_4bit_use_double_quant else 0
        return Scheme(options.bnb_4bit_quant_type, nested_block=nested_block)
    return Scheme("int8") if options.load_in_8bit else None


def flags_for(options: QuantisationOptions) -> str:
    """The command-line flags that decide the quantised weights, or nothing if there is no quantisation."""
    scheme = scheme_of(options)
    if scheme is None:
        return ""
    others = [" --bnb-4bit-quant-type fp4"] if scheme.kind == "fp4" else []
    others += [" --bnb-4bit-use-double-quant"] if scheme.nested_block else []
    others += [] if options.quantize_experts else [" --no-quantize-experts"]
    others += [f" --llm-int8-skip-modules {name}" for name in sorted(options.llm_int8_skip_modules)]
    return flag(f"load_in_{scheme.bits}bit") + "".join(others)


def quantised_part(source: TensorSource) -> PackedSource | None:
    return next(each for each in source.walk() if isinstance(each, PackedSource)) if source.packed_bytes else None


def as_stored(source: TensorSource) -> Quantised | None:
    """The quantised matrix as bitsandbytes stores it, unless this source is unquantised or has an adapter."""
    inner = source.stored if isinstance(source, Transposed) else source
    return inner if isinstance(inner, Quantised) else None


def scheme_in(spec: ModelSpec) -> Scheme | None:
    """Returns the spec's scheme if it is in one of bitsandbytes' formats, which are those that can be written."""
    parts = map(quantised_part, spec.sources.values())
    return next((part.scheme for part in parts if isinstance(part, Quantised)), None)


def format_in(spec: ModelSpec) -> str | None:
    """The name of the format that most of its quantised weights have, such as "FP8" or "4-bit"."""
    sizes = Counter[str]()
    for source in spec.sources.values():
        if part := quantised_part(source):
            sizes[part.name] += source.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def is_stored_quantised(spec: ModelSpec) -> bool:
    """Whether it came with quantised weights, as opposed to being quantised while it is read."""
    parts = filter(None, map(quantised_part, spec.sources.values()))
    return any(not isinstance(part, Quantising) for part in parts)


def for_full_training(spec: ModelSpec) -> ModelSpec:
    """An adapter whose base is quantised as it is read is dequantised. Other packed weights are refused."""
    adapted = any(isinstance(each, PlusProduct) for each in spec.sources.values())
    if adapted and not is_stored_quantised(spec):
        wide = {each: Converted(each, each.dtype, name) for name, each in spec.sources.items() if each.packed_bytes}
        return replace(spec, sources={name: wide.get(each, each) for name, each in spec.sources.items()})
    if name := format_in(spec):
        raise ShardwiseError(
            f"{name} weights cannot be trained themselves.\n"
            "Add --lora-rank 16, or train a model that is not quantised. `shardwise export` dequantises a checkpoint."
        )
    return spec


def quantised(spec: ModelSpec, options: QuantisationOptions, *, with_adapter: bool = False) -> ModelSpec:
    """An adapter stays exact beside its quantised base, as in PEFT, unless it is to be quantised with it."""
    scheme, stored = scheme_of(options), scheme_in(spec)
    if scheme is None:
        return spec
    if (stored_as := format_in(spec)) and (stored is None or stored.bits != scheme.bits):
        raise ShardwiseError(
            f"{spec.name} has {stored_as} weights, and quantising them again would lose more.\n"
            f"Leave out --load-in-{scheme.bits}bit, or use the checkpoint that it was made from."
        )
    model, sources = spec.skeleton(), dict(spec.sources)
    layers, stacks = _chosen(model, spec, options)
    if with_adapter and stacks:
        logger.warning(
            "The experts are written unquantised, as transformers cannot load them in bitsandbytes' formats. "
            "To quantise them too, give the same options when you load the result."
        )
    if not (layers or stored or (stacks and not with_adapter)):
        reason = "it has no plain linear layer but the head and those of --llm-int8-skip-modules"
        logger.warning("--load-in-%dbit quantises nothing in %s: %s.", scheme.bits, spec.name, reason)
    for name, flipped in stacks.items():
        if not (with_adapter or sources[name].packed_bytes or name in spec.from_adapter):
            sources[name] = each_expert(sources[name], partial(_under_update, scheme=scheme, flipped=flipped))
    for name, flipped in layers.items():
        source = sources[name]
        if with_adapter and (not stored or (isinstance(source, PlusProduct) and source.packed_bytes)):
            sources[name] = _quantising(source, stored or scheme, flipped)
        elif not (stored or name in spec.from_adapter):
            sources[name] = _under_update(source, scheme, flipped)
    return replace(spec, sources=sources)


def _chosen(model: Model, spec: ModelSpec, options: QuantisationOptions) -> list[dict[str, bool]]:
    """The layers' weights and the stacks of experts to quantise, and for each whether its matrices are [in, out]."""
    modules, skipped = dict(model.named_modules()), options.llm_int8_skip_modules
    for unknown in (each for each in skipped if not any(f".{each}." in f".{name}." for name in modules)):
        logger.warning("%s in --llm-int8-skip-modules has no effect, as the model has no such module.", unknown)
    names = [weight.names[0] for weight in find_structure(model, spec.sources).weights if weight.quantisable]
    layers = {name: isinstance(modules[name.rpartition(".")[0]], Conv1D) for name in names}
    stacks = {f"{at}.{name}": flipped for at in modules for name, flipped in expert_stacks(modules[at]).items()}
    left = {name for name in layers | stacks for each in skipped if f".{each}." in f".{name.removesuffix('.weight')}."}
    chosen = layers, stacks if options.quantize_experts else {}
    return [{name: flipped for name, flipped in found.items() if name not in left} for found in chosen]


def _under_update(matrix: TensorSource, scheme: Scheme, flipped: bool) -> TensorSource:
    """Quantises a matrix, and keeps any adapter's update exact beside it."""
    if isinstance(matrix, PlusProduct):
        return PlusProduct(_quantising(matrix.base, scheme, flipped), matrix.left, matrix.right)
    return _quantising(matrix, scheme, flipped)


def _quantising(source: TensorSource, scheme: Scheme, flipped: bool) -> TensorSource:
    """bitsandbytes' matrices are [out, in], whatever the layer's own order."""
    return Quantising(source.transposed(), scheme).transposed() if flipped else Quantising(source, scheme)


def config_entry(scheme: Scheme, model: Model, sources: Mapping[str, TensorSource], dtype: str) -> dict[str, Any]:
    """What transformers keeps under `quantization_config`."""
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": scheme.bits == 4,
        "load_in_8bit": scheme.bits == 8,
        "bnb_4bit_quant_type": scheme.kind if scheme.bits == 4 else "fp4",
        "bnb_4bit_use_double_quant": bool(scheme.nested_block),
        "bnb_4bit_compute_dtype": dtype,
        "llm_int8_skip_modules": [name for name in linear if not as_stored(sources[f"{name}.weight"])],
    }
