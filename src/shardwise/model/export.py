"""Writes folders that plain transformers and plain PEFT load."""

import copy
import json
import logging
import math
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.derived import Converted, PlusProduct
from shardwise.checkpoint.folder import write_weights
from shardwise.checkpoint.quantised_keys import apart
from shardwise.checkpoint.safetensors_file import write_safetensors
from shardwise.model import internals
from shardwise.model.adapters import CONFIG_FILE, WEIGHTS_FILE, Adapter, record_quantisation
from shardwise.model.blueprint import Blueprint
from shardwise.model.edits import token_matrices
from shardwise.model.internals import Tokenizer
from shardwise.model.quantising import as_stored, config_entry, scheme_in

logger = logging.getLogger(__name__)


def write_model(
    folder: Path, blueprint: Blueprint, tokenizer: Tokenizer, dtype: torch.dtype, *, packed: bool = False
) -> None:
    """Quantised weights are written dequantised, unless `packed`."""
    model = blueprint.skeleton()
    first_names = {source: name for name, source in reversed(list(blueprint.sources.items()))}  # ties are saved once
    names = [name for name, source in blueprint.sources.items() if first_names[source] == name]
    tensors = {key: blueprint.sources[name] for name, key in internals.stored_keys(model, names).items()}
    kept = {key: part for key, source in tensors.items() if packed and (part := as_stored(source))}
    write_weights(
        folder, apart({key: kept.get(key) or Converted(source, dtype, key) for key, source in tensors.items()})
    )
    if dtype != torch.float32:
        _report_rounding(blueprint, dtype)
    config = copy.deepcopy(blueprint.config)
    config.dtype, config.architectures = dtype, [blueprint.model_class.__name__]
    if hasattr(config, "use_cache"):
        config.use_cache = True
    untied = len({blueprint.sources[name] for name in token_matrices(model)}) > 1
    if untied and not getattr(config, "scale_decoder_outputs", False):  # for T5, "untied" also means "unscaled"
        config.tie_word_embeddings = False
    if packed and (scheme := scheme_in(blueprint)):
        config.quantization_config = config_entry(scheme, model, blueprint.sources, str(dtype).removeprefix("torch."))
    config.save_pretrained(folder)
    internals.save_own_code(model, folder)
    _write_beside_weights(folder, blueprint.generation_config, tokenizer)


def _report_rounding(blueprint: Blueprint, dtype: torch.dtype) -> None:
    squares = [source.rounding(dtype) for source in blueprint.sources.values() if isinstance(source, PlusProduct)]
    lost, update = sum(each[0] for each in squares), sum(each[1] for each in squares)
    if lost and update:
        logger.warning(
            "Rounding the merged weights to %s makes an error of %.0f%% of the adapter's own update. "
            "The adapter itself is exact, and so is --save-dtype float32.",
            str(dtype).removeprefix("torch."),
            100 * math.sqrt(lost / update),
        )


def write_adapter(folder: Path, adapter: Adapter, generation_config: Any, tokenizer: Tokenizer) -> None:
    write_safetensors(folder / WEIGHTS_FILE, adapter.tensors)
    (folder / CONFIG_FILE).write_text(json.dumps(adapter.config, indent=2))
    if adapter.quantisation is not None:
        record_quantisation(folder, adapter.quantisation)
    _write_beside_weights(folder, generation_config, tokenizer)


def _write_beside_weights(folder: Path, generation_config: Any, tokenizer: Tokenizer) -> None:
    # Not save_pretrained, which refuses harmless settings, such as a temperature with sampling off.
    settings = generation_config.to_diff_dict() | {"use_cache": True}
    settings.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library reports a full disk as plain Exception
        raise OSError(str(error)) from error
