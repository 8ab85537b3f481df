"""Multimodal models: which of their parts text never reaches, and which cannot run on text alone."""

import inspect
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from shardwise.compat.aliases import Config, Model

FAMILIES = tomllib.loads(Path(__file__).with_name("families.toml").read_text())


class UnbuiltTower(nn.Module):
    """Stands for a tower from timm, so that text needs neither timm nor torchvision."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config


def is_from_timm(config: Config) -> bool:
    return config.model_type in ("timm_wrapper", "gemma3n_vision")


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
