"""Writes folders that plain transformers and plain PEFT load."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from shardwise import hf_internals
from shardwise.files.bitsandbytes_keys import apart
from shardwise.files.folder import write_weights
from shardwise.files.safetensors_file import write_safetensors
from shardwise.hf_internals import Tokenizer
from shardwise.model.adapter_config import CONFIG_FILE
from shardwise.model.adapter_files import WEIGHTS_FILE, Adapter, record_quantisation
from shardwise.model.edits import token_matrices
from shardwise.model.quantise import as_stored, config_entry, scheme_in
from shardwise.model.rounding import report_rounding
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import Converted


def write_model(folder: Path, spec: ModelSpec, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    """Writes the model, with quantised weights dequantised, and reports what rounding to `dtype` loses."""
    write_model_files(folder, spec, tokenizer, dtype, packed=False)
    report_rounding(spec, spec, dtype, packed=False)


def write_model_files(folder: Path, spec: ModelSpec, tokenizer: Tokenizer, dtype: torch.dtype, *, packed: bool) -> None:
    """Quantised weights are written dequantised, unless `packed`."""
    model = spec.skeleton()
    first_names = {source: name for name, source in reversed(list(spec.sources.items()))}  # ties are saved once
    names = [name for name, source in spec.sources.items() if first_names[source] == name]
    tensors = {key: spec.sources[name] for name, key in hf_internals.stored_keys(model, names).items()}
    kept = {key: part for key, source in tensors.items() if packed and (part := as_stored(source))}
    write_weights(
        folder, apart({key: kept.get(key) or Converted(source, dtype, key) for key, source in tensors.items()})
    )
    config = copy.deepcopy(spec.config)
    config.dtype, config.architectures = dtype, [spec.model_class.__name__]
    if hasattr(config, "use_cache"):
        config.use_cache = True
    untied = len({spec.sources[name] for name in token_matrices(model)}) > 1
    if untied and not getattr(config, "scale_decoder_outputs", False):  # for T5, "untied" also means "unscaled"
        config.tie_word_embeddings = False
    if packed and (scheme := scheme_in(spec)):
        config.quantization_config = config_entry(scheme, model, spec.sources, str(dtype).removeprefix("torch."))
    config.save_pretrained(folder)
    hf_internals.save_own_code(model, folder)
    _write_beside_weights(folder, spec.generation_config, tokenizer)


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
