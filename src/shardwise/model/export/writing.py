"""Writes model folders in the form that their base has, and adapters in the form that PEFT loads."""

import json
from pathlib import Path
from typing import Any

from shardwise import compat
from shardwise.formats.bitsandbytes.source import apart
from shardwise.formats.folder import write_weights
from shardwise.formats.safetensors_file import write_safetensors
from shardwise.model.export.config import config_settings
from shardwise.model.export.keys import stored_tensors
from shardwise.model.export.side_files import SideFiles
from shardwise.model.lora.config import CONFIG_FILE
from shardwise.model.lora.files import BASE_FILE, PREFIX, QUANTISATION_FILE, WEIGHTS_FILE, Adapter
from shardwise.model.save_dtypes import SaveDtype
from shardwise.model.spec import ModelSpec
from shardwise.options.base import names_of
from shardwise.options.model import QuantisationOptions


def write_model(
    folder: Path, spec: ModelSpec, side_files: SideFiles, dtype: SaveDtype, *, packed: bool = False
) -> None:
    """Quantised weights are written dequantised, unless `packed`."""
    write_weights(folder, apart(stored_tensors(spec, dtype, packed=packed)))
    write_settings(folder, spec, side_files, dtype, packed=packed)


def write_settings(folder: Path, spec: ModelSpec, side_files: SideFiles, dtype: SaveDtype, *, packed: bool) -> None:
    """All of a model's folder but its weights."""
    settings = config_settings(spec, dtype, packed=packed, end_token=side_files.new_end_token)
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    _write_generation_config(folder, spec.generation_config)
    side_files.write(folder)
    if spec.origin is None:
        compat.save_own_code(spec.skeleton(), folder)


def write_adapter(folder: Path, adapter: Adapter, generation_config: Any, side_files: SideFiles) -> None:
    write_safetensors(folder / WEIGHTS_FILE, {PREFIX + key: each for key, each in adapter.tensors.items()})
    (folder / CONFIG_FILE).write_text(json.dumps(adapter.config, indent=2))
    if adapter.quantisation is not None:
        settings = {name: getattr(adapter.quantisation, name) for name in names_of(QuantisationOptions)}
        (folder / QUANTISATION_FILE).write_text(json.dumps({"format_version": 1} | settings, indent=2))
    if adapter.base_digest is not None:
        (folder / BASE_FILE).write_text(json.dumps({"format_version": 1, "digest": adapter.base_digest}))
    _write_generation_config(folder, generation_config)
    side_files.write(folder, whole=False)


def _write_generation_config(folder: Path, generation_config: Any) -> None:
    # Not save_pretrained, which refuses harmless settings, such as a temperature with sampling off.
    settings = generation_config.to_diff_dict() | {"use_cache": True}
    settings.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))
