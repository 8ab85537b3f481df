"""Gives the metadata and tensors of a GGUF file for a model or its adapter, and checks a written file against them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwise import compat
from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.folder import ModelFolder
from shardwise.formats.gguf.architectures import EXPORTED, Variant, lost_settings, metadata_of
from shardwise.formats.gguf.header import Contents
from shardwise.formats.gguf.location import GgufModel
from shardwise.formats.gguf.rules import rope_tensors
from shardwise.formats.gguf.source import GgufTensor
from shardwise.formats.gguf.tensors import file_tensors
from shardwise.formats.gguf.tokenizer import vocabulary_of
from shardwise.model.export.rounding import first_rows
from shardwise.model.from_gguf import SAMPLING
from shardwise.model.resolve import resolve
from shardwise.model.spec import ModelSpec
from shardwise.model.towers import name_in_wrapper
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Stacked
from shardwise.weights.sources import MemoryTensor, TensorSource

logger = logging.getLogger(__name__)

Tensors = dict[str, TensorSource]
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
GGUF_TYPES = {"f32": 1e-6, "f16": 1e-3, "bf16": 4e-3, "q8_0": 5e-3, "q4_0": 0.13}
"""Rounding to each type moves a weight by at most this share of the largest in its row."""


def model_as_gguf(spec: ModelSpec, tokenizer: Tokenizer) -> tuple[dict[str, Any], Tensors]:
    (variant, tensors), config = _arranged(spec), spec.config.get_text_config()
    if tensors[_HEAD] is tensors[_EMBEDDING] and variant.tied is not False:
        del tensors[_HEAD]
    elif variant.tied:
        raise _refusal(spec, "llama.cpp has no place for its head, which differs from its embedding")
    tensors |= {key: MemoryTensor(each) for key, each in rope_tensors(config).items()}
    metadata = {"general.architecture": variant.architectures[0]} | metadata_of(config, variant)
    unwritten = {key: GgufTensor(each.shape, each, "F32") for key, each in tensors.items()}
    if lost := lost_settings(config, Contents(spec.name, metadata, unwritten)):
        raise _refusal(spec, f"the file cannot state its {some_of(lost)}, so the answers would change")
    ends = spec.generation_config.eos_token_id
    vocabulary = vocabulary_of(tokenizer, tensors[_EMBEDDING].length, [ends] if isinstance(ends, int) else ends or [])
    if vocabulary is None:
        raise _refusal(spec, "the file cannot state how its tokenizer splits text, or all its end tokens")
    for key, name in SAMPLING.items():
        if (value := getattr(spec.generation_config, name, None)) is not None:
            metadata[f"general.sampling.{key}"] = value if key == "top_k" else float(value)
    return metadata | vocabulary, tensors


def adapter_as_gguf(spec: ModelSpec, folders: Sequence[ModelFolder]) -> tuple[dict[str, Any], Tensors]:
    """`spec` has the adapter merged, and `folders` are the adapter's and its base's."""
    if len(folders) != 2:
        raise ShardwiseError(f"{spec.name} is not one adapter on a whole model.\nLeave out --no-merge.")
    base = folders[1].contents() if isinstance(folders[1], GgufModel) else None
    variant, tensors = _arranged(spec)
    factors, unfit = Tensors(), sorted(spec.from_adapter)
    for key, source in tensors.items():
        matrices = source.members if isinstance(source, Stacked) else [source]
        if not (updates := [each for each in matrices if isinstance(each, PlusProduct)]):
            continue
        is_even = len(updates) == len(matrices) and len({each.left.shape for each in updates}) == 1
        if not (is_even and key.startswith("blk.") and (base is None or key in base.tensors)):
            unfit.append(key)
            continue
        # Each layer's own scale is in `left`. llama.cpp multiplies by alpha, which is 1, and divides by the rank.
        halves = {"a": [each.right for each in updates], "b": [each.left * len(each.right) for each in updates]}
        factors |= {f"{key}.lora_{half}": MemoryTensor(torch.stack(each).squeeze(0)) for half, each in halves.items()}
    if unfit:
        raise ShardwiseError(f"llama.cpp cannot change {some_of(unfit)} as {spec.name} does.\nLeave out --no-merge.")
    architecture = base.metadata["general.architecture"] if base else variant.architectures[0]
    metadata = {"general.architecture": architecture, "general.type": "adapter"}
    return metadata | {"adapter.type": "lora", "adapter.lora.alpha": 1.0}, factors


def read_back(spec: ModelSpec, path: Path, kind: str) -> ModelSpec:
    """Returns the spec with the file's weights, unless their first rows differ by more than rounding to `kind` does."""
    read = resolve(ModelFolder(str(path)), trust_remote_code=False)[0].sources
    sources = {name_in_wrapper(name, spec.sources): source for name, source in read.items()}
    for name, source in sources.items():
        exact, saved = first_rows(spec.sources[name], source)
        if not (saved - exact).abs().max() <= GGUF_TYPES[kind] * exact.abs().max() + 1e-5:
            raise ShardwiseError(f"{name} is read back with other numbers, so no file is kept. Check the disk.")
    return replace(spec, sources={**spec.sources, **sources})


def _arranged(spec: ModelSpec) -> tuple[Variant, Tensors]:
    config = spec.config.get_text_config()
    variant = EXPORTED.get(config.model_type)
    if variant is None or not spec.model_class.__module__.startswith("transformers."):
        raise _refusal(spec, f"it is not one of transformers' own {', '.join(sorted(EXPORTED))}")
    if config is not spec.config:
        logger.warning("The file has only the text model of %s, and not its parts for images or audio.", spec.name)
    model = compat.build_empty(compat.model_class_for(config, spec.name, None, False), config, torch.float32)
    sources = {name: spec.sources[name_in_wrapper(name, spec.sources)] for name in model.state_dict()}
    return variant, file_tensors(model, sources, variant)


def _refusal(spec: ModelSpec, cause: str) -> ShardwiseError:
    return ShardwiseError(
        f"{spec.name}, a {spec.config.model_type} model, cannot be written as GGUF: {cause}.\n"
        "Export it to a folder. llama.cpp's convert_hf_to_gguf.py may be able to convert that."
    )
