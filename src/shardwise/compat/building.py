"""Chooses a model's class, builds the model without its weights, and finds the towers that text never reaches."""

import copy
import inspect
import re
import threading
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import initialization

from shardwise.compat.aliases import Config, Model
from shardwise.compat.patching import patched_for_this_thread

_FROM_TIMM = ("timm_wrapper", "gemma3n_vision")
_BUILDING = threading.RLock()
FAMILIES = tomllib.loads(Path(__file__).with_name("families.toml").read_text())


def build_empty(model_class: Any, config: Config, dtype: torch.dtype) -> Model:
    """A model with meta parameters and real buffers, since no checkpoint has the rotary tables."""

    def register_on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        register(module, name, parameter)

    def without_timm(config: Config, **options: Any) -> nn.Module:
        return UnbuiltTower(config) if config.model_type in _FROM_TIMM else from_config(config, **options)

    # torch's hooks and transformers' `no_init_weights` would also reach the layers that other threads make.
    with _BUILDING, ExitStack() as patches:
        register, from_config = nn.Module.register_parameter, transformers.AutoModel.from_config
        patches.enter_context(patched_for_this_thread(transformers.AutoModel, "from_config", without_timm))
        patches.enter_context(patched_for_this_thread(nn.Module, "register_parameter", register_on_meta))
        skipped = [(nn.init, name) for name in initialization.TORCH_INIT_FUNCTIONS]
        for owner, name in [*skipped, (transformers.PreTrainedModel, "init_weights")]:
            patches.enter_context(patched_for_this_thread(owner, name, lambda *_, **__: None))
        config = copy.deepcopy(config)
        if config.model_type == "rwkv":  # it would divide its weights in place, which its norms then undo
            config.rescale_every = 0
        model = model_class._from_config(config, dtype=dtype)
        if model.get_output_embeddings() is None and (inner := getattr(model, "language_model", None)):
            model.get_output_embeddings = inner.get_output_embeddings
        model.tie_weights()
    wide = model._get_dtype_plan(dtype)  # such as T5's `wo` under float16, or a router's bias
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if any(re.search(pattern, name) for pattern in wide) and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return model.eval()


def stays_wide(model: Model, name: str) -> bool:
    """Such as T5's `wo`, which transformers neither narrows nor quantises."""
    return any(f".{module}." in f".{name}" for module in model._keep_in_fp32_modules or ())


def model_class_for(config: Config, name: str, revision: str | None, trust_remote_code: bool) -> Any | None:
    """The class with a language-model head for this config, if there is one. A multimodal model keeps its wrapper."""
    seq2seq = transformers.AutoModelForSeq2SeqLM
    causal = transformers.AutoModelForCausalLM
    auto = seq2seq if config.is_encoder_decoder else causal
    remote = (getattr(config, "auto_map", None) or {}).get(auto.__name__)
    if remote and trust_remote_code:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(remote, name, revision=revision)
    multimodal = transformers.AutoModelForMultimodalLM
    order = (seq2seq, multimodal) if config.is_encoder_decoder else (multimodal, causal, seq2seq)
    return next((each._model_mapping[type(config)] for each in order if type(config) in each._model_mapping), None)


def initial_value(model: Model, name: str) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(owner)).to_empty(device="cpu")
    model._init_weights(module)
    value: Tensor = getattr(module, attribute)
    return value


def save_own_code(model: Model, folder: Path) -> None:
    if type(model).__module__.startswith("transformers_modules"):
        transformers.dynamic_module_utils.custom_object_save(model, folder)


def config_from_json(kind: Any, settings: dict[str, Any]) -> Any:
    """In a file, transformers spells an infinite number as an object."""
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(settings)))


class UnbuiltTower(nn.Module):
    """Stands for a tower from timm, so that text needs neither timm nor torchvision."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config


def tower_names(model: Model) -> tuple[str, ...]:
    """The modules and parameters that only images, video or audio pass through."""
    kind = model.config.model_type
    found = list(FAMILIES["towers"].get(kind, ()))
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and getattr(module.config, "text_config", None):
            found += _beside_the_text_model(model, module, name)
        if kind == "mllama":  # its decoder skips these blocks when there is no image
            found += [f"{name}.layers.{index}" for index in getattr(module, "cross_attention_layers", ())]
    return tuple(name for name in dict.fromkeys(found) if name not in FAMILIES["used_by_text"].get(kind, ()))


def _beside_the_text_model(model: Model, wrapper: Model, name: str) -> Iterator[str]:
    text_class = type(wrapper.config.text_config)
    text_models = {each for each in wrapper.modules() if type(getattr(each, "config", None)) is text_class}
    if not any(isinstance(each, transformers.PreTrainedModel) for each in text_models):
        return
    used = text_models | {model.get_output_embeddings()}

    def unused_in(module: nn.Module, prefix: str) -> Iterator[str]:
        yield from (prefix + own for own, _ in module.named_parameters(recurse=False))
        for child_name, child in module.named_children():
            if used.isdisjoint(child.modules()):
                if type(child) in (UnbuiltTower, nn.Module) or child.state_dict() or any(child.children()):
                    yield prefix + child_name
            elif child not in used:
                yield from unused_in(child, f"{prefix}{child_name}.")

    yield from unused_in(wrapper, f"{name}." if name else "")


def input_besides_text(config: Config, model_class: Any | None) -> str | None:
    """What this model cannot write text without: "images" or "audio". None if text is enough."""
    for needed, kinds in FAMILIES["needs"].items():
        if config.model_type in kinds:
            return str(needed)
    if model_class is None:
        return "audio" if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING else None
    arguments = inspect.signature(model_class.forward).parameters
    pixels = arguments.get("pixel_values")
    if "input_ids" not in arguments:
        return "images" if pixels or "flattened_patches" in arguments else None
    return "images" if pixels and pixels.default is pixels.empty else None
