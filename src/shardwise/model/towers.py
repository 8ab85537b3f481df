"""The towers of a multimodal model, which are the parts that text never reaches.

Their tensors stay in the spec under the wrapper's own names, so that exports copy them. They are not in a model's
structure, so nothing plans, loads, quantises or trains them.
"""

from collections.abc import Container, Iterable, Mapping
from operator import attrgetter

import torch
from torch import nn

from shardwise import compat
from shardwise.compat import Model
from shardwise.weights.sources import TensorSource


def inside(name: str, modules: Iterable[str]) -> bool:
    """Whether this module or tensor is one of these, or a part of one."""
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def drop_towers(model: Model, towers: Iterable[str] | None = None) -> Model:
    """Empties these towers, or all. Each keeps its plain attributes, which the wrapper may read for text too."""
    for name in compat.tower_names(model) if towers is None else towers:
        tower, empty = attrgetter(name)(model), None
        if isinstance(tower, nn.Module):
            empty, plain = nn.Module(), {key: value for key, value in vars(tower).items() if not key.startswith("_")}
            compat.attach(empty, **{"device": torch.device("cpu")} | plain)
        compat.replace_member(model, name, empty)
    return model


def unbuilt_towers(model: Model) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, compat.UnbuiltTower)]


def fit_towers(model: Model, sources: Mapping[str, TensorSource]) -> None:
    """Makes the towers hold what the checkpoint does: some are stripped from it, and timm's are known only from it."""
    unbuilt = unbuilt_towers(model)
    for name in (name for name in sources if inside(name, unbuilt)):
        *path, attribute = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        empty = torch.empty(sources[name].shape, device="meta")
        module.register_parameter(attribute, nn.Parameter(empty, requires_grad=False))
    drop_towers(model, stripped_towers(model, sources))


def stripped_towers(model: Model, stored: Mapping[str, TensorSource]) -> list[str]:
    """Those of which the checkpoint has nothing, as when a model was saved for text alone."""
    return [tower for tower in compat.tower_names(model) if not any(inside(name, [tower]) for name in stored)]


def name_in_wrapper(name: str, known: Container[str]) -> str:
    """For a name in the text model alone, which is what `AutoModelForCausalLM` makes of Qwen3.5 or Llama 4."""
    guesses = name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}"
    return next((guess for guess in guesses if guess in known), name)
