"""Chooses the layers and the tokens' rows that LoRA trains, and names the layers so that PEFT finds the same ones."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Model
from shardwise.errors import ShardwiseError, did_you_mean
from shardwise.model.edits import token_matrices
from shardwise.model.lora.config import ending_in
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import block_names
from shardwise.model.towers import inside

logger = logging.getLogger(__name__)

# PEFT takes these endings to mean the stacked experts too, as they did before transformers stacked them.
_NAMES_OF_EXPERTS = {"gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
_ALIKE, _IDENTICAL = 0.99, 0.9999  # the cosine of two rows
_NEAR_ZERO = 0.01  # of an ordinary row's length
_COMPARED = 256


def matching_modules(model: Model, endings: Sequence[str], option: str) -> list[str]:
    """The modules outside the towers whose names have these endings. Each ending must name a module."""
    towers = compat.tower_names(model)
    everywhere = [name for name, _ in model.named_modules(remove_duplicate=False)]
    names = [name for name in everywhere if not inside(name, towers)]
    for ending in (ending for ending in endings if not ending_in(names, [ending])):
        if not ending_in(everywhere, [ending]):
            known = sorted({name.rpartition(".")[2] for name in names if hasattr(model.get_submodule(name), "weight")})
            raise ShardwiseError(
                f"{option} names {ending}, which this model lacks.{did_you_mean(ending, known)} It has: "
                f"{', '.join(known)}."
            )
        cause = f"{option} names {ending}, which only images or audio pass through, so text cannot train it."
        if not ending_in(names, endings):
            raise ShardwiseError(f"{cause}\nName a part of the text model, or leave the option out.")
        logger.warning("%s It is left as it is.", cause)
    return ending_in(names, endings)


def lora_targets(model: Model, endings: Sequence[str]) -> list[str]:
    """With no endings, every linear layer in the text model's blocks that can take an adapter."""
    linear = [name for name, module in model.named_modules() if _is_linear(module)]
    bypassed = ending_in(linear, compat.FAMILIES["bypassed_linears"].get(model.config.get_text_config().model_type, ()))
    if tuple(endings) in ((), ("all-linear",)):
        blocks = block_names(model)
        return [name for name in linear if inside(name, blocks) and name not in bypassed]
    targets = matching_modules(model, endings, "--lora-target-modules")
    matrices = token_matrices(model)
    if unfit := [name for name in targets if name not in linear or f"{name}.weight" in matrices]:
        raise ShardwiseError(
            f"--lora-target-modules names {unfit[0]}, which is an embedding, the head or not a linear layer.\n"
            "Train it in full with --lora-modules-to-save."
        )
    return targets


def what_lora_trains(spec: ModelSpec) -> str:
    """For a spec with LoRA's layers in it."""
    adapted = Counter(_kind(name.partition(".lora_A.")[0]) for name in spec.trained if ".lora_A." in name)
    of_parameters = (re.search(r"(\w+)\.lora_(\w+)\.left$", name) for name in spec.trained)
    adapted.update(f"{found[1]}.{found[2]}" for found in of_parameters if found)
    whole = sorted({_kind(name.rpartition(".")[0]) for name in spec.trained if ".lora_" not in name})
    trained = {spec.sources[name] for name in spec.trained}
    count, total = (sum(math.prod(each.shape) for each in part) for part in (trained, set(spec.sources.values())))
    layers = ", ".join(f"{number} {kind}" for kind, number in sorted(adapted.items()))
    also = f", and trains weights of {', '.join(whole)} themselves" if whole else ""
    return f"LoRA adapts {adapted.total()} modules ({layers}){also}: {count:,} weights, {count / total:.2%} of all."


def _kind(module: str) -> str:
    return next(part for part in reversed(f"model.{module}".split(".")) if part != "base_layer" and not part.isdigit())


def _is_linear(module: nn.Module) -> bool:
    """Some subclasses of Linear do more than a product, such as routers that also choose the experts."""
    if type(module) is nn.Linear or not isinstance(module, nn.Linear):
        return isinstance(module, nn.Linear | Conv1D)
    try:
        output = module(torch.empty(3, module.in_features, device="meta"))
    except Exception:  # it wants other arguments or shapes
        return False
    return isinstance(output, torch.Tensor) and output.shape == (3, module.out_features)


def names_for_peft(targets: list[str], model: Model) -> list[str]:
    """The last parts of the names, if PEFT would pick out the same modules by those."""
    endings = sorted({name.rpartition(".")[2] for name in targets})
    has_experts = any(each.ndim > 2 and "experts" in name for name, each in model.named_parameters())
    same = set(ending_in([name for name, _ in model.named_modules(remove_duplicate=False)], endings)) == set(targets)
    return endings if same and not (has_experts and _NAMES_OF_EXPERTS.intersection(endings)) else targets


def untrained_tokens(spec: ModelSpec, used: Collection[int], added: Collection[int], *, chats: bool) -> set[int]:
    """Those of the `used` tokens whose row in the embedding or head is zero, or like that of another `added` token.

    LoRA on the blocks can neither read such a token nor predict it. A model that `chats` already has learned to tell
    rows apart that are merely alike.
    """
    model, found = spec.skeleton(), set[int]()
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)  # its row is zero on purpose
    for source in {spec.sources[name] for name in token_matrices(model)}:
        asked = sorted(index for index in used if index < source.length)
        if not (asked and source.has_numbers):
            continue
        others = sorted(index for index in {*added} - {*asked} if index < source.length)[:_COMPARED]
        rows = source.gather(asked + others).to("cpu", torch.float32)
        ordinary = source.gather(range(0, source.length, source.length // 16 + 1)).to("cpu", torch.float32)
        directions = functional.normalize(rows, dim=1)
        twinned = (directions[: len(asked)] @ directions.T > (_IDENTICAL if chats else _ALIKE)).sum(1) > 1
        empty = rows[: len(asked)].norm(dim=1) < _NEAR_ZERO * ordinary.norm(dim=1).median()
        untrained = twinned | (empty & torch.tensor([index != padding for index in asked]))
        found.update(compress(asked, untrained))
    return found
