"""Chooses a model's class, builds the model without its weights, and saves its code and chat templates."""

import copy
import re
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import initialization

from shardwise.compat.aliases import Config, Model, Tokenizer
from shardwise.compat.patching import patched_for_this_thread
from shardwise.compat.wrappers import FAMILIES, UnbuiltTower, is_from_timm

_BUILDING = threading.RLock()


def build_empty(model_class: Any, config: Config, dtype: torch.dtype) -> Model:
    """A model with meta parameters and real buffers, since no checkpoint has the rotary tables."""

    def register_on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        register(module, name, parameter)

    def without_timm(config: Config, **options: Any) -> nn.Module:
        return UnbuiltTower(config) if is_from_timm(config) else from_config(config, **options)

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


def bypassed_linears(config: Config) -> tuple[str, ...]:
    """Linear layers whose weights the model uses without calling them, so that it would pass an adapter by."""
    return tuple(FAMILIES["bypassed_linears"].get(config.get_text_config().model_type, ()))


def initial_value(model: Model, name: str) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(owner)).to_empty(device="cpu")
    model._init_weights(module)
    value: Tensor = getattr(module, attribute)
    return value


def save_own_code(model: Model, folder: Path) -> None:
    if type(model).__module__.startswith("transformers_modules"):
        transformers.dynamic_module_utils.custom_object_save(model, folder)


def save_chat_templates(tokenizer: Tokenizer, folder: Path) -> None:
    """As Jinja files, which transformers 4 and 5, vLLM and llama.cpp's converter all read."""
    tokenizer.save_chat_templates(folder, {}, None, save_jinja_files=True)


def config_from_json(kind: Any, settings: dict[str, Any]) -> Any:
    """In a file, transformers spells an infinite number as an object."""
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(settings)))
