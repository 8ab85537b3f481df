"""Goes on from an adapter that exists: its settings become the run's, and its tensors the starting weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardwise.errors import ShardwiseError, some_of
from shardwise.files.checkpoint import RUN_FILE
from shardwise.files.folder import ModelFolder
from shardwise.model.adapter_config import lora_settings
from shardwise.model.adapter_files import PREFIX, Adapter, read_adapter
from shardwise.model.lora import Lora
from shardwise.model.spec import ModelSpec
from shardwise.options.base import flag
from shardwise.options.training import LoraOptions
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)

Options = TypeVar("Options", bound=LoraOptions)
_COMPARED_ROWS = 64
_REMEDY = "Give the --model that it was trained on, or merge it with `shardwise export` and train on the result."


def adapter_folder(name: str) -> ModelFolder:
    """A run's folder stands for its adapter."""
    inner = Path(name).expanduser() / "adapter"
    return ModelFolder(str(inner) if inner.is_dir() else name)


def check_base(adapter: Adapter, base: ModelSpec, folders: Sequence[ModelFolder]) -> None:
    merged = Path(adapter.name).expanduser().resolve().with_name("model")
    if (
        any(Path(folder.name).expanduser().resolve() == merged for folder in folders)
        and merged.with_name(RUN_FILE).exists()
    ):
        raise ShardwiseError(
            f"{merged} has this adapter merged into it already.\n"
            f"Give its base as --model ({adapter.config.get('base_model_name_or_path')}), or leave out --lora-init."
        )
    adapted = _adapted_modules(adapter)
    if (
        adapted
        and not any(f"{name}.weight" in base.sources for name in adapted)
        and not adapter.config.get("target_parameters")
    ):
        raise ShardwiseError(f"{adapter.name} adapts {adapted[0]}, which {base.name} lacks.\n{_REMEDY}")


def _adapted_modules(adapter: Adapter) -> list[str]:
    return [
        key.removeprefix(PREFIX).removesuffix(".lora_A.weight")
        for key in adapter.tensors
        if key.endswith(".lora_A.weight")
    ]


def adapter_in(folder: ModelFolder) -> Adapter:
    adapter = read_adapter(folder)
    if adapter is None:
        raise ShardwiseError(
            f"{folder.name} has no adapter_config.json. Give --lora-init a PEFT adapter, such as RUN/adapter."
        )
    return adapter


def with_settings_of(adapter: Adapter, options: Options) -> Options:
    settings, rank = lora_settings(adapter.config, adapter.name), adapter.config.get("r", 8)
    names = _adapted_modules(adapter)
    if settings.alpha_pattern or adapter.config.get("rank_pattern"):
        raise ShardwiseError(f"{adapter.name} has several ranks or alphas, and a run trains one of each.\n{_REMEDY}")
    own: dict[str, Any] = {
        "lora_rank": rank,
        "lora_alpha": settings.scale("", rank) * rank,
        "lora_target_modules": tuple(sorted(name for name in names if settings.adapts(name))),
        "lora_target_parameters": tuple(settings.target_parameters),
        "lora_modules_to_save": tuple(settings.modules_to_save),
    }
    for name in ("lora_rank", "lora_alpha", "lora_target_modules", "lora_target_parameters"):
        if getattr(options, name) and getattr(options, name) != own[name]:
            raise ShardwiseError(
                f"--lora-init takes {flag(name)} from the adapter, which has {own[name]!s:.60}. Leave it out."
            )
    own["lora_modules_to_save"] = options.lora_modules_to_save or own["lora_modules_to_save"]
    return replace(options, **own)


def started_from(adapter: Adapter, lora: Lora) -> ModelSpec:
    ours = lora.adapter({name: lora.spec.sources[name] for name in lora.spec.trained}).tensors
    unfit = [key for key, source in adapter.tensors.items() if key not in ours or ours[key].shape != source.shape]
    unfit += [key for key in ours if ".lora_" in key and key not in adapter.tensors]
    if unfit:
        raise ShardwiseError(
            f"These tensors of {adapter.name} do not suit this model and its tokens: {some_of(unfit)}.\n{_REMEDY} "
            "If it trained a tied module in full, name that in --lora-modules-to-save."
        )
    if not all(_rows_agree(saved, own, lora.new_ids.start) for saved, own in lora.token_matrices_in(adapter)):
        logger.warning(
            "The embeddings saved in %s differ from this model's, as if it had another base. Only its rows for new "
            "tokens are taken. To keep the others, give the --model that it was trained on.",
            adapter.name,
        )
    return lora.resumed(adapter)


def _rows_agree(saved: TensorSource, own: TensorSource, count: int) -> bool:
    """Whether a sample of the first `count` rows is the same, to bfloat16's rounding."""
    sample = range(0, count, max(1, count // _COMPARED_ROWS))
    return torch.allclose(saved.gather(sample).float(), own.gather(sample).float(), rtol=2**-7, atol=1e-6)
