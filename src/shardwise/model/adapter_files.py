"""Merges a PEFT LoRA adapter into a spec. Each weight is merged as it is read, in float32."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from shardwise import hf_internals
from shardwise.errors import ShardwiseError
from shardwise.files.folder import ModelFolder, read_weight_file
from shardwise.model.edits import resized, token_matrices
from shardwise.model.key_matching import match_tensors
from shardwise.model.spec import ModelSpec, read_json
from shardwise.options.base import names_of
from shardwise.options.quantisation import QuantisationOptions, known_settings
from shardwise.weights.derived import PlusProduct
from shardwise.weights.sources import TensorSource

PREFIX = "base_model.model."
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
QUANTISATION_FILE, _QUANTISATION_VERSION = "base_quantization.json", 1
_LOW_RANK = re.compile(r"(.+)\.lora_(?:A\.weight|embedding_A)")
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
)


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorSource]
    quantisation: QuantisationOptions | None = None
    """To be recorded with it."""


def read_adapter(folder: ModelFolder) -> Adapter | None:
    config = read_json(folder, CONFIG_FILE)
    if config is None:
        return None
    kinds = [config.get("peft_type")] * (config.get("peft_type") != "LORA")
    kinds += [config["init_lora_weights"]] * (
        config.get("init_lora_weights") not in (None, True, False, "gaussian", "eva", "orthogonal")
    )
    if kinds := kinds + [key for key in _UNSUPPORTED if config.get(key)]:
        raise ShardwiseError(
            f"{folder.name} is an adapter with {kinds[0]}, and only plain LoRA is supported.\n"
            "Merge it with PEFT's merge_and_unload, and use the result."
        )
    weights = folder.find(WEIGHTS_FILE) or folder.find("adapter_model.bin")
    if weights is None:
        raise ShardwiseError(f"{folder.name} has an adapter's config and no {WEIGHTS_FILE}. Fetch that file.")
    return Adapter(folder.name, config, read_weight_file(weights))


def record_quantisation(folder: Path, options: QuantisationOptions) -> None:
    settings = {name: getattr(options, name) for name in names_of(QuantisationOptions)}
    (folder / QUANTISATION_FILE).write_text(json.dumps({"format_version": _QUANTISATION_VERSION} | settings, indent=2))


def training_quantisation(folder: ModelFolder) -> QuantisationOptions | None:
    """How the base was quantised while we trained this adapter."""
    settings = read_json(folder, QUANTISATION_FILE)
    if settings is not None and settings.get("format_version", _QUANTISATION_VERSION) != _QUANTISATION_VERSION:
        raise ShardwiseError(f"{QUANTISATION_FILE} in {folder.name} is of a newer format. Upgrade shardwise.")
    return None if settings is None else known_settings(settings)


def merged(base: ModelSpec, adapter: Adapter) -> ModelSpec:
    model = base.skeleton()
    stored = {key.removeprefix(PREFIX).replace(".base_layer.", "."): source for key, source in adapter.tensors.items()}
    pairs = {}
    for key in list(stored):
        if (match := _LOW_RANK.fullmatch(key)) and (other := _second_half(key)) in stored:
            pairs[f"{match[1]}.weight"] = stored.pop(key), stored.pop(other)
    names, _ = hf_internals.translate_keys(model, [*stored, *pairs])
    sources = dict(base.sources)
    copies = adapter.config.get("modules_to_save") or ()
    for key, source in stored.items():
        name = names.get(key, key)
        # PEFT loads a whole tensor in place, keeping its ties, unless it made a copy of that module.
        apart = any(key.rpartition(".")[0].endswith(each) for each in copies) and not adapter.config.get(
            "ensure_weight_tying"
        )
        tied = [] if apart else [other for other, old in base.sources.items() if old is base.sources.get(name)]
        sources |= dict.fromkeys([name, *tied], source)
    for key, (down, up) in pairs.items():
        name = names.get(key, key)
        if name not in sources:
            raise ShardwiseError(
                f"{adapter.name} adapts {key}, which {base.name} does not have. Use the base that it was trained on."
            )
        left, right = (
            up.read(torch.float32) * _scale(adapter.config, key, down.length),
            down.read(torch.float32),
        )
        if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D | torch.nn.Embedding):
            left, right = right.T, left.T
        if (len(left), right.shape[1]) != sources[name].shape:
            raise ShardwiseError(
                f"{adapter.name} has another shape for {key} than {base.name}. Use the base that it was trained on."
            )
        sources[name] = PlusProduct(sources[name], left, right)
    config = resized(base.config, sources[token_matrices(model)[0]].length)
    empty = hf_internals.build_empty(base.model_class, config, torch.float32)
    return replace(
        base,
        name=adapter.name,
        config=config,
        from_adapter=frozenset(names.get(key, key) for key in stored),
        sources=match_tensors(empty, sources, adapter.name, own_head=False),
    )


def _second_half(key: str) -> str:
    return key.replace("lora_A", "lora_B").replace("lora_embedding_A", "lora_embedding_B")


def _scale(config: Mapping[str, Any], key: str, rank: int) -> float:
    module = key.removesuffix(".weight")
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next(
        (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)),
        config.get("lora_alpha", 8),
    )
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
