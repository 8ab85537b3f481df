"""Reads a PEFT LoRA adapter, and merges it into a spec. Each weight is merged as it is read, in float32."""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.folder import ModelFolder, read_weight_file
from shardwise.model.edits import resized, token_matrices
from shardwise.model.identity import digest_of
from shardwise.model.key_matching import match_tensors
from shardwise.model.lora.config import CONFIG_FILE, TRAINING_STATE, LoraSettings, lora_settings, refusal, wrong_base
from shardwise.model.lora.parameter_targets import ParameterUpdates
from shardwise.model.quantise import flags_for, is_stored_quantised, scheme_of
from shardwise.model.spec import ModelSpec, read_json
from shardwise.model.towers import name_in_wrapper
from shardwise.options.model import QuantisationOptions, known_settings
from shardwise.weights.derived import PlusProduct
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)

PREFIX = "base_model.model."
WEIGHTS_FILE = "adapter_model.safetensors"
QUANTISATION_FILE = "base_quantization.json"
BASE_FILE, _ROWS_OF_THE_BASE = "base_weights.json", 4
_OF_THE_WEIGHTS = ("load_in_4bit", "load_in_8bit", "quantize_experts", "llm_int8_skip_modules")
_OF_FOUR_BITS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
Options = TypeVar("Options", bound=QuantisationOptions)
_LOW_RANK = re.compile(r"(.+)\.lora_(?:A\.weight|embedding_A)")


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorSource]
    """By PEFT's keys, without the `PREFIX` that its files give them."""
    quantisation: QuantisationOptions | None = None
    """How the base was quantised in training, which is saved beside the adapter."""
    base_digest: str | None = None
    """The `local_digest` of the base in training, which is saved beside the adapter too."""

    @cached_property
    def settings(self) -> LoraSettings:
        return lora_settings(self.config, self.name)


def read_adapter(folder: ModelFolder) -> Adapter | None:
    config = read_json(folder, CONFIG_FILE)
    if config is None:
        return None
    lora_settings(config, folder.name)
    weights = folder.find(WEIGHTS_FILE) or folder.find("adapter_model.bin")
    if weights is None:
        raise folder.lacks(WEIGHTS_FILE, f"has an adapter's config and no {WEIGHTS_FILE}. Fetch that file.")
    base = read_json(folder, BASE_FILE) if folder.is_local else None
    tensors = {key.removeprefix(PREFIX): source for key, source in read_weight_file(weights).items()}
    return Adapter(folder.name, config, tensors, base_digest=(base or {}).get("digest"))


def adapter_in(folder: ModelFolder, remedy: str = "Give a PEFT adapter.") -> Adapter:
    """Reads a folder that must hold an adapter."""
    adapter = read_adapter(folder)
    if adapter is None:
        raise folder.lacks(CONFIG_FILE, f"has no {CONFIG_FILE}. {remedy}")
    return adapter


def local_digest(base: ModelSpec) -> str | None:
    """Hashes a few rows of each weight in a local folder. It stands in for the commit that pins a base on the hub."""
    if base.origin is None or not base.origin.folder.is_local:
        return None
    digests = {digest_of(source, _ROWS_OF_THE_BASE) for source in base.origin.stored.values()}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def refuse_changed_base(adapter: Adapter, base: ModelSpec) -> None:
    if adapter.base_digest and local_digest(base) not in (None, adapter.base_digest):
        raise ShardwiseError(
            f"{base.name} has other weights than {adapter.name} was trained on.\n"
            f"Restore them, or use its run's model/. To use it on these weights anyway, delete its {BASE_FILE}."
        )


def training_quantisation(folder: ModelFolder) -> QuantisationOptions | None:
    """Returns how the base was quantised while we trained this adapter."""
    settings = read_json(folder, QUANTISATION_FILE)
    if settings is not None and settings.get("format_version", 1) != 1:
        raise ShardwiseError(f"{QUANTISATION_FILE} in {folder.name} is of a newer format. Upgrade shardwise.")
    return None if settings is None else known_settings(settings)


def as_trained(options: Options, adapter: ModelFolder, base: ModelSpec) -> Options:
    """Fills in the quantisation that the adapter's base had in training, wherever the options do not say otherwise."""
    trained, told = training_quantisation(adapter), options.given()
    if trained is None or is_stored_quantised(base):
        return options
    switches = [name for name in ("load_in_4bit", "load_in_8bit") if name in told]
    if all(getattr(options, name) == getattr(trained, name) for name in switches):
        names = [*_OF_THE_WEIGHTS, *(_OF_FOUR_BITS if trained.load_in_4bit else ())]
        unsaid = [name for name in names if name not in told or not scheme_of(options)]
        options = options.filled(**{name: getattr(trained, name) for name in unsaid})
    if flags_for(options) != flags_for(trained):
        logger.warning("This adapter was trained with %s, so these options change its answers.", flags_for(trained))
    return options


def names_in_base(
    model: compat.Model, base: ModelSpec, adapter: Adapter, keys: Collection[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Finds the base's tensor for each of these keys of an adapter. `model` is the base's skeleton.

    Returns the names of those that are replaced, by key, and of those that are adapted, by the key of their A matrix.
    What PEFT would not load is left out.
    """
    known = set(keys)
    adapted = {key: f"{_module(key)}.weight" for key in keys if _LOW_RANK.fullmatch(key) and key_of_b(key) in known}
    halves = {*adapted, *map(key_of_b, adapted)}
    others = (key for key in keys if key not in halves and not TRAINING_STATE.search(key))
    replaced = {key: key.replace(".base_layer.", ".") for key in others}
    renamed, _ = compat.translate_keys(model, [*replaced.values(), *adapted.values()])
    names = {key: name_in_wrapper(renamed.get(each, each), base.sources) for key, each in (replaced | adapted).items()}
    # With ensure_weight_tying, PEFT also adapts the layers that are tied to a target.
    tied = token_matrices(model) if adapter.settings.ensure_weight_tying else []
    used = {key: names[key] for key in adapted if adapter.settings.adapts(_module(key)) or names[key] in tied}
    if unused := [_module(key) for key in adapted if key not in used]:
        logger.warning(
            "%s holds matrices for %s, which its %s does not target. They are left out, as in PEFT.",
            *(adapter.name, some_of(unused), CONFIG_FILE),
        )
    return {key: names[key] for key in replaced}, used


def merged(base: ModelSpec, adapter: Adapter, *, read_once: bool = False) -> ModelSpec:
    """If the result is to be `read_once`, the updates of stacked experts, which are large, are not kept in memory."""
    model, settings, stored = base.skeleton(), adapter.settings, dict(adapter.tensors)
    updates = ParameterUpdates(model, base, settings, adapter.name, read_once=read_once)
    sources = {**base.sources, **updates.of_parameters(stored), **updates.of_single_experts(stored)}
    replaced, adapted = names_in_base(model, base, adapter, stored)
    for key, name in replaced.items():
        # PEFT loads a whole tensor in place, keeping its ties, unless it made a copy of that module.
        apart = _module(key).endswith(tuple(settings.modules_to_save)) and not settings.ensure_weight_tying
        tied = [] if apart else [other for other, old in base.sources.items() if old is base.sources.get(name)]
        sources |= dict.fromkeys([name, *tied], stored[key])
    for key_of_a, name in adapted.items():
        down, up, scale = factors_of(model, replace(base, sources=sources), adapter, key_of_a, name)
        left, right = up.read(torch.float32).mul_(scale), down.read(torch.float32)
        if _is_inputs_first(model, name):
            left, right = right.T, left.T
        sources[name] = PlusProduct(sources[name], left, right)
    embedding = token_matrices(model)[0]
    rows = sources[embedding].length  # some have more rows than their vocabulary
    config = base.config if rows == base.sources[embedding].length else resized(base.config, rows)
    empty = compat.build_empty(base.model_class, config, torch.float32)
    sources = match_tensors(empty, sources, adapter.name, own_head=False)
    return replace(base, name=adapter.name, config=config, sources=sources, from_adapter=frozenset(replaced.values()))


def factors_of(
    model: compat.Model, base: ModelSpec, adapter: Adapter, key_of_a: str, name: str
) -> tuple[TensorSource, TensorSource, float]:
    """Returns A, B and their scale, unless they do not fit the base's weight of this `name`."""
    down, up, layer = adapter.tensors[key_of_a], adapter.tensors[key_of_b(key_of_a)], _module(key_of_a)
    if name not in base.sources:
        raise wrong_base(adapter.name, f"adapts {layer}.weight, which {base.name} does not have")
    if len(down.shape) != 2 or len(up.shape) != 2:
        raise refusal(adapter.name, f"LoRA on {layer}", "that layer is a convolution")
    shape = base.sources[name].shape[:: -1 if _is_inputs_first(model, name) else 1]
    if (up.length, down.shape[1]) != shape or up.shape[1] != down.length:
        if adapter.settings.use_qalora:  # PEFT heeds it only on a GPTQ base, and the shapes tell whether it did
            raise refusal(adapter.name, "use_qalora", "its A matrices take pooled inputs")
        raise wrong_base(adapter.name, f"has another shape for {layer}.weight than {base.name}")
    return down, up, adapter.settings.scale(layer, down.length)


def _is_inputs_first(model: compat.Model, weight: str) -> bool:
    return isinstance(model.get_submodule(_module(weight)), Conv1D | torch.nn.Embedding)


def key_of_b(key_of_a: str) -> str:
    return key_of_a.replace("lora_A", "lora_B").replace("lora_embedding_A", "lora_embedding_B")


def _module(key: str) -> str:
    """Returns the layer that a tensor or an A matrix belongs to."""
    return found[1] if (found := _LOW_RANK.fullmatch(key)) else key.rpartition(".")[0].removesuffix(".base_layer")
