"""All that is needed to build a model in any layout: its class, its config and a source for each tensor."""

import copy
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, GenerationConfig

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, explaining, first_line, some_of
from shardwise.formats.folder import ModelFolder
from shardwise.formats.quantisation_config import declared_quantised, drop_quantisation, method_in, weights_alone
from shardwise.model.key_matching import declared_tensors, match_tensors, refuse_classifier, with_experts_stacked
from shardwise.model.towers import drop_towers, fit_towers
from shardwise.weights.sources import MemoryTensor, TensorSource


@dataclass(frozen=True)
class Origin:
    """The folder that a model was read from, as it was then. An export keeps its keys, settings and side files."""

    folder: ModelFolder
    settings: Mapping[str, Any]
    """Its config.json."""
    stored: Mapping[str, TensorSource]
    """By the keys of its files, with one source for each quantised matrix."""
    config: Config
    sources: Mapping[str, TensorSource]
    """The spec's config and sources before any change."""


@dataclass(frozen=True)
class Built:
    """What a model that the caller built says about itself, besides its config and weights."""

    name_or_path: str
    quantisation: Mapping[str, Any] | None
    """Its `quantization_config`."""
    frozen: frozenset[str]
    """The weights whose `requires_grad` the caller has turned off."""


@dataclass(frozen=True)
class ModelSpec:
    name: str
    model_class: Any
    config: Config
    generation_config: Any
    sources: Mapping[str, TensorSource]
    """By the model's own names. Names that share a source are tied. The towers' tensors are here too."""
    adapt: Callable[[Model], None] | None = None
    """Adds layers, such as LoRA's, to each new skeleton."""
    trained: frozenset[str] = frozenset()
    from_adapter: frozenset[str] = frozenset()
    """The tensors that an adapter replaced whole."""
    origin: Origin | None = None
    """None unless the weights are from a folder in the Hugging Face format."""
    built: Built | None = None
    not_applied: str | None = None
    """What its checkpoint quantises besides the weights, such as "activations"."""
    undropped: frozenset[str] = frozenset()
    """The dropout rates that are off, but that the config keeps because evaluation scales by them."""
    router_aux_loss_coef: float = 0
    """How much of the model's own load-balancing loss a training pass adds."""
    adapters: tuple[str, ...] = ()
    """The names of the adapters that share this base. The first has the number 1."""

    def adapter_number(self, name: str | None) -> int:
        """The base alone has no name, and the number 0."""
        if name is not None and name not in self.adapters:
            known = f"Use one of: {some_of(self.adapters)}." if self.adapters else "Load it with --lora-modules."
            raise ShardwiseError(f"There is no adapter called {name!r:.80}. {known}")
        return 0 if name is None else self.adapters.index(name) + 1

    @property
    def has_numbers(self) -> bool:
        """False for a spec that was made from a config alone."""
        return all(source.has_numbers for source in self.sources.values())

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Model:
        """A new model without weights, tied as the checkpoint is. It has its towers, which `drop_towers` removes."""
        model = compat.build_empty(self.model_class, self.config, dtype)
        fit_towers(model, self.sources)
        if self.adapt is not None:
            self.adapt(model)
        made: dict[TensorSource, nn.Parameter] = {}
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            fresh = nn.Parameter(torch.empty_like(parameter), requires_grad=name in self.trained)
            compat.replace_member(model, name, made.setdefault(self.sources[name], fresh))
        return model

    def trainable(self) -> frozenset[str]:
        """All parameters but the towers' and those that the architecture fixes, such as sinusoidal positions."""
        model = drop_towers(compat.build_empty(self.model_class, self.config, torch.float32))
        return frozenset(name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad)


def from_folder(folder: ModelFolder, trust_remote_code: bool = False, *, weights: bool = True) -> ModelSpec:
    """Without `weights`, or if they may not be downloaded, the sources have the config's shapes and no numbers."""
    settings, config = _read_config(folder, trust_remote_code)
    method = method_in(settings, folder.name, lambda name: read_json(folder, name))
    model_class = compat.model_class_for(config, folder.name, folder.commit, trust_remote_code)
    refuse_classifier(folder.name, config.architectures)
    _refuse_without_text(folder.name, config, model_class)
    if model_class is None:
        raise ShardwiseError(
            f"{folder.name} is a {config.model_type} model, which transformers cannot generate text with.\n"
            "Use a causal or encoder-decoder language model, or pass --trust-remote-code if it has its own code."
        )
    model = compat.build_empty(model_class, config, torch.float32)
    own_head = settings.get("tie_word_embeddings") is False
    named = settings.get("transformers_weights")
    # Only the files' headers say for certain which matrices are quantised, so a plan reads those that are here.
    stored = None
    if folder.weights_at_hand(named) if weights else method and folder.is_local:
        with nullcontext() if weights else suppress(ShardwiseError):
            stored = folder.tensors(named)
    if stored is not None:
        stored = with_experts_stacked(model, weights_alone(model, stored, folder.name, method))
        sources = match_tensors(model, stored, folder.name, own_head=own_head)
        origin = Origin(folder, settings, stored, config, sources)
    else:
        sources, origin = declared_tensors(model, config.dtype or torch.float32, own_head=own_head), None
        if method is not None:
            sources |= declared_quantised(model, sources, folder.name, method)
    generation_config = read_generation_config(folder, settings)
    unused = method.not_applied if method else None
    return ModelSpec(folder.name, model_class, config, generation_config, sources, origin=origin, not_applied=unused)


def from_model(built: Model) -> ModelSpec:
    """A model that the caller built. Its tensors are only read."""
    if not (hasattr(type(built), "_from_config") and built.can_generate()):
        raise ShardwiseError(
            f"A {type(built).__name__} is not a plain transformers language model.\n"
            "Give a hub name, a model's or an adapter's folder, or a transformers model that has a language-model head."
        )
    method = method_in(built.config.to_dict(), type(built).__name__)
    if method is not None and method.name != "bitsandbytes":  # other libraries rearrange the tensors for their kernels
        raise ShardwiseError(
            f"This {type(built).__name__} was loaded with {method.name}, which can be read only from its files.\n"
            "Give the model's name or folder instead."
        )
    name = built.name_or_path or type(built).__name__
    wrapped: dict[int, TensorSource] = {}
    stored = {}
    for key, tensor in built.state_dict(keep_vars=True).items():
        if tensor.is_meta:
            raise ShardwiseError(f"{key} of this model is not in memory. Give the model's name or folder instead.")
        stored[key] = wrapped.setdefault(id(tensor), MemoryTensor(tensor))
    model_class = compat.stock_class(built)
    _refuse_without_text(name, built.config, model_class)
    config = copy.deepcopy(built.config)
    drop_quantisation(config)
    stock = compat.build_empty(model_class, config, torch.float32)
    if edits := list(compat.edits_in(built, stock)):
        raise ShardwiseError(
            f"This model is not a stock {model_class.__name__}: {some_of(edits)}. Only its config and weights can be "
            "taken, so it would compute something else here.\n"
            "Undo that. Give a setting of the config to from_pretrained, and a rate of dropout to train as dropout=."
        )
    head = wrapped.get(id(getattr(built.get_output_embeddings(), "weight", None)))
    sources = match_tensors(stock, stored, name, own_head=sum(each is head for each in stored.values()) == 1)
    quantisation = built.config.to_dict().get("quantization_config")
    about = Built(built.name_or_path, quantisation, _frozen(built, stock, sources))
    return ModelSpec(name, model_class, config, copy.deepcopy(built.generation_config), sources, built=about)


def _frozen(built: Model, stock: Model, sources: Mapping[str, TensorSource]) -> frozenset[str]:
    """Quantised weights and fixed tables never need a gradient, so their flags say nothing of the caller's wishes."""
    weights, usual = (each.named_parameters(remove_duplicate=False) for each in (built, drop_towers(stock)))
    off = {name.replace("_orig_mod.", "") for name, weight in weights if not weight.requires_grad}
    frozen = (name for name, weight in usual if weight.requires_grad and name in off)
    return frozenset(name for name in frozen if not sources[name].packed_bytes)


def _refuse_without_text(name: str, config: Config, model_class: Any | None) -> None:
    if needed := compat.input_besides_text(config, model_class):
        raise ShardwiseError(
            f"{name} is a {config.model_type} model, which needs {needed}, and shardwise reads and writes only text.\n"
            "Run it with transformers, or use a model that can answer a text prompt."
        )


def _read_config(folder: ModelFolder, trust_remote_code: bool) -> tuple[dict[str, Any], Config]:
    settings = read_json(folder, "config.json")
    if settings is None:
        raise folder.lacks("config.json", "has no config.json. Give a model in the Hugging Face format.")
    if trust_remote_code and "auto_map" in settings:
        folder.download(["*.py"])  # transformers would blame the model for a failure of the hub
    try:
        config = AutoConfig.from_pretrained(folder.name, revision=folder.commit, trust_remote_code=trust_remote_code)
    except Exception as error:  # configs validate themselves, with errors of many classes
        needs_trust = "auto_map" in settings and not trust_remote_code
        remedy = "It has its own code: pass --trust-remote-code if you trust it." if needs_trust else ""
        raise ShardwiseError(
            f"transformers cannot read the config of {folder.name}: {first_line(error)}.\n"
            + (remedy or "Correct config.json, or upgrade transformers if the model is newer.")
        ) from error
    drop_quantisation(config)
    return settings, config


def read_generation_config(folder: ModelFolder, model_settings: dict[str, Any] | None = None) -> Any:
    """Older models keep these settings in config.json. None, if there are neither."""
    settings = read_json(folder, "generation_config.json")
    problem = f"The generation settings of {folder.name} are not valid"
    with explaining(problem, "Correct generation_config.json.", TypeError, ValueError):
        if settings is None:
            return model_settings and GenerationConfig.from_model_config(dict(model_settings))
        # transformers drops the keys that it does not know from a file that says it was made from config.json.
        as_in_vllm = settings.keys() & {"presence_penalty", "frequency_penalty", "logit_bias"}
        return GenerationConfig.from_dict(settings | {"_from_model_config": False} if as_in_vllm else settings)


def read_json(folder: ModelFolder, filename: str) -> dict[str, Any] | None:
    path = folder.find(filename)
    with explaining(f"{path} is not a JSON object", "Fetch it again.", TypeError, ValueError):
        return dict(json.loads(path.read_bytes())) if path else None
