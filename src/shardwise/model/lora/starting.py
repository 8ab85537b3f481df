"""Goes on from an adapter that exists: its settings become the run's, and its tensors the starting weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.checkpoint import RUN_FILE
from shardwise.formats.folder import ModelFolder
from shardwise.model.edits import token_matrices
from shardwise.model.lora.adding import Lora
from shardwise.model.lora.files import Adapter, key_of_b, names_in_base, refuse_changed_base
from shardwise.model.lora.parameter_targets import find_targets
from shardwise.model.spec import ModelSpec
from shardwise.options.base import flag
from shardwise.options.training import TrainOptions

logger = logging.getLogger(__name__)

_FEW_ROWS = 256
_REMEDY = "Give the --model that it was trained on, or merge it with `shardwise export` and train on the result."


def adapter_folder(name: str) -> ModelFolder:
    """A run's folder stands for its adapter."""
    inner = Path(name).expanduser() / "adapter"
    return ModelFolder(str(inner) if inner.is_dir() else name)


def with_base_of(adapter: Adapter, options: TrainOptions) -> TrainOptions:
    """Without --model, a run trains on the base that the adapter names. That base is taken at the adapter's commit."""
    base = adapter.config.get("base_model_name_or_path")
    if options.model is None:
        if not base:
            raise ShardwiseError(f"{adapter.name} is an adapter that names no base. Give its base as --model.")
        logger.info("The model is %s, which %s names as its base.", base, adapter.name)
        options = options.filled(model=base)
    if options.model != base or Path(base).exists():
        return options
    return options.filled(revision=options.revision or adapter.config.get("revision"))


def check_base(adapter: Adapter, base: ModelSpec, folders: Sequence[ModelFolder]) -> None:
    merged = Path(adapter.name).expanduser().resolve().with_name("model")
    is_in_base = any(Path(folder.name).expanduser().resolve() == merged for folder in folders)
    if is_in_base and merged.with_name(RUN_FILE).exists():
        raise ShardwiseError(
            f"{merged} has this adapter merged into it already.\n"
            f"Give its base as --model ({adapter.config.get('base_model_name_or_path')}), or leave out --lora-init."
        )
    if base.name == adapter.config.get("base_model_name_or_path"):  # any other base is the user's own choice
        refuse_changed_base(adapter, base)


def going_on_from(adapter: Adapter, base: ModelSpec, options: TrainOptions) -> tuple[Adapter, TrainOptions]:
    """Returns the adapter under the keys that this run saves, and the options with the adapter's settings."""
    model, settings, rank = base.skeleton(), adapter.settings, adapter.config.get("r", 8)
    of_parameters = {key for target in find_targets(model, settings.target_parameters) for key in target.keys}
    replaced, adapted = names_in_base(model, base, adapter, sorted(adapter.tensors.keys() - of_parameters))
    if adapted and base.sources.keys().isdisjoint(adapted.values()) and not settings.target_parameters:
        layer = min(adapted).rpartition(".lora_")[0]
        raise ShardwiseError(f"{adapter.name} adapts {layer}, which {base.name} lacks.\n{_REMEDY}")
    pairs = {key: name.removesuffix(".weight") + key[key.rindex(".lora_") :] for key, name in adapted.items()}
    pairs |= {key_of_b(key): key_of_b(own) for key, own in pairs.items()}
    keys = {key: key for key in of_parameters} | replaced | pairs
    adapter = replace(adapter, tensors={keys[key]: each for key, each in adapter.tensors.items() if key in keys})
    layers = [key.removesuffix(".lora_A.weight") for key in pairs.values() if key.endswith(".lora_A.weight")]
    if settings.alpha_pattern or adapter.config.get("rank_pattern"):
        raise ShardwiseError(f"{adapter.name} has several ranks or alphas, and a run trains one of each.\n{_REMEDY}")
    # A head may be listed only so that PEFT does not tie it. It was trained in full if most of its rows have changed.
    changed = _changed_rows(adapter, base)
    in_part = [name for name, rows in changed.items() if len(rows) < base.sources[f"{name}.weight"].length / 2]
    own: dict[str, Any] = {
        "lora_rank": rank,
        "lora_alpha": settings.scale("", rank) * rank,
        "lora_target_modules": tuple(sorted(layers)),
        "lora_target_parameters": tuple(settings.target_parameters),
    }
    for name, value in own.items():
        if getattr(options, name) and getattr(options, name) != value:
            raise ShardwiseError(
                f"--lora-init takes {flag(name)} from the adapter, which has {value!s:.60}. Leave it out."
            )
    in_full = options.lora_modules_to_save or tuple(name for name in settings.modules_to_save if name not in in_part)
    return adapter, options.filled(**own, lora_modules_to_save=in_full)


def started_from(adapter: Adapter, lora: Lora) -> ModelSpec:
    ours = lora.adapter({name: lora.spec.sources[name] for name in lora.spec.trained}).tensors
    unfit = [key for key, source in adapter.tensors.items() if key not in ours or ours[key].shape != source.shape]
    unfit += [key for key in ours if ".lora_" in key and key not in adapter.tensors]
    if unfit:
        raise ShardwiseError(
            f"These tensors of {adapter.name} do not suit this model and its tokens: {some_of(unfit)}.\n{_REMEDY} "
            "If it trained a tied module in full, name that in --lora-modules-to-save."
        )
    return lora.resumed(adapter)


def rows_learned_by(adapter: Adapter, base: ModelSpec, in_full: Sequence[str]) -> set[int]:
    """Returns the tokens whose rows the adapter replaces, apart from those of modules that are trained in full."""
    changed = _changed_rows(adapter, base)
    whole = {base.sources[f"{name}.weight"] for name in changed if name.endswith(tuple(in_full))}
    rows = {row for name in changed if base.sources[f"{name}.weight"] not in whole for row in changed[name]}
    if len(rows) > _FEW_ROWS:
        logger.warning(
            "%d rows of the embeddings saved in %s differ from this model's, as if it had another base. The adapter's "
            "are taken, as in PEFT, and trained.",
            *(len(rows), adapter.name),
        )
    return rows


def _changed_rows(adapter: Adapter, base: ModelSpec) -> dict[str, list[int]]:
    """For each embedding or head that the adapter holds, finds the rows that differ from the base's."""
    changed: dict[str, list[int]] = {}
    for name in token_matrices(base.skeleton()):
        saved, own = adapter.tensors.get(name), base.sources[name]
        if saved and own.has_numbers and saved.shape[1:] == own.shape[1:] and saved.length >= own.length:
            rows = changed[name.removesuffix(".weight")] = []
            for start, tile in own.tiles():
                differs = saved.rows(start, start + len(tile)) != tile.to("cpu", saved.dtype)
                rows += (start + torch.nonzero(differs.any(1))[:, 0]).tolist()
    return changed
