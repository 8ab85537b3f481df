"""How the keys of a checkpoint map to the names of a model's tensors."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from shardwise.compat.aliases import Model

ConversionStep = tuple[str, tuple[int, ...]]
"""What it does, and to which dimensions."""


def _step(operation: Any) -> ConversionStep:
    name = type(operation).__name__
    if name == "Transpose":
        return "transpose to fit" if operation.check_dims else "transpose", (operation.dim0, operation.dim1)
    if name == "Interleave":  # its own direction takes interleaved rows apart
        return "interleave" if getattr(operation, "inverse", False) else "deinterleave", (operation.dim,)
    known = {"MergeModulelist": "stack", "Concatenate": "concatenate"}.get(name)
    return (known, (operation.dim,)) if known else (name, ())


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that become one or more of the model's by stacking, splitting or permuting."""

    converter: Any
    name: str
    keys: list[tuple[str, str]]
    """Each stored key, and the converter's pattern that it matched."""

    def steps(self) -> list[ConversionStep]:
        """What it does, in order. There are none if it makes several tensors."""
        return list(map(_step, self.converter.operations)) if len(self.converter.target_patterns) == 1 else []

    def keys_by_pattern(self) -> list[list[str]]:
        """In the order in which they are stacked and concatenated."""
        return [[key for key, matched in self.keys if matched == each] for each in self.converter.source_patterns]

    def run(self, model: Model, fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.name, key, pattern, fetch(key))
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def revert(self, model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The stored tensors, by their keys, that `run` turns into these."""
        saved = core_model_loading.revert_weight_conversion(model, dict(tensors))
        (again,) = translate_keys(model, saved)[1]  # transformers' keys may have another prefix than the stored ones
        return {
            key: saved[other]
            for keys, others in zip(self.keys_by_pattern(), again.keys_by_pattern(), strict=True)
            for key, other in zip(keys, others, strict=True)
        }


def translate_keys(model: Model, keys: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
    """The model's name for each stored key that is only renamed, and the conversions for the rest."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    names: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state:
            names[key] = key if key in state else name
        elif pattern is None:
            names[key] = name
        else:
            conversions.setdefault(name, Conversion(by_pattern[pattern], name, [])).keys.append((key, pattern))
    return names, list(conversions.values())


def saved_tensors(model: Model, names: Sequence[str]) -> dict[str, Tensor]:
    """What `save_pretrained` would write for these of the model's tensors, by key."""
    state = model.state_dict()
    return dict(core_model_loading.revert_weight_conversion(model, {name: state[name] for name in names}))


def stored_keys(model: Model, names: Sequence[str]) -> dict[str, str]:
    """The key under which published checkpoints store each name. Converted tensors keep their name."""
    state = model.state_dict()
    reverted = core_model_loading.revert_weight_conversion(model, {name: state[name] for name in names})
    renamed = {id(tensor): key for key, tensor in reverted.items()}
    return {name: renamed.get(id(state[name]), name) for name in names}


def may_be_unused(model: Model, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def may_be_absent(model: Model, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())
