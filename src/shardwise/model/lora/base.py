"""The files that a new adapter names as its base. On them it must give the answers that it gave in training."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.folder import ModelFolder
from shardwise.model.lora.files import local_digest
from shardwise.model.quantise import is_stored_quantised, quantised, scheme_in
from shardwise.model.spec import Built, ModelSpec, from_folder
from shardwise.model.towers import name_in_wrapper
from shardwise.options.model import ModelOptions, QuantisationOptions, known_settings
from shardwise.weights.sources import TensorSource, same_numbers

logger = logging.getLogger(__name__)

# Callers commonly set these for training, and they change no logits.
_INCIDENTAL = re.compile(
    r"^(_|use_cache|dtype|architectures|output_|return_dict|transformers_version)|_token_id|drop|_config|loss"
)
_REQUANTISED = 0.05  # the relative difference between quantising on another device, or from another dtype


@dataclass(frozen=True)
class AdapterBase:
    name: str | None = None
    """None if no files hold the weights that the adapter is trained on."""
    commit: str | None = None
    quantisation: QuantisationOptions | None = None
    """How the files' weights are quantised as they are read."""
    digest: str | None = None


def adapter_base(spec: ModelSpec, folder: ModelFolder | None, options: ModelOptions) -> AdapterBase:
    """`folder` is where the spec was opened from, unless it is of a built model."""
    quantisation = options if scheme_in(spec) and not is_stored_quantised(spec) else None
    if folder is not None:
        return AdapterBase(_lasting_name(spec.name), folder.commit, quantisation, local_digest(spec))
    assert spec.built is not None
    try:
        return _files_of(spec, spec.built, quantisation, options.trust_remote_code)
    except ShardwiseError as error:
        logger.warning(
            "The adapter will name no base, and opens only on this very model: %s. The run's model/ stands alone.",
            first_line(error),
        )
        return AdapterBase()


def _files_of(spec: ModelSpec, built: Built, asked: QuantisationOptions | None, trust_remote_code: bool) -> AdapterBase:
    """Refuses a built model that is not what its own files hold."""
    if not built.name_or_path:
        raise ShardwiseError("it was not loaded from files")
    folder = ModelFolder(built.name_or_path, download_weights=False)
    files, quantisation = from_folder(folder, trust_remote_code), None
    if not is_stored_quantised(files):
        quantisation = known_settings(built.quantisation) if built.quantisation else asked
    files = quantised(files, quantisation or QuantisationOptions())
    own, stored = _settings(spec), _settings(files)
    if changed := next((name for name in own if name in stored and own[name] != stored[name]), None):
        raise ShardwiseError(f"its {changed} is not that of {folder.name}")
    originals = {name: files.sources.get(name_in_wrapper(name, files.sources)) for name in spec.sources}
    pairs = {(source, originals[name]): name for name, source in spec.sources.items()}
    for (source, original), name in pairs.items():
        if original is None or not _same_weights(source, original):
            raise ShardwiseError(f"its {name} is not that of {folder.name}")
    return AdapterBase(_lasting_name(folder.name), folder.commit, quantisation, local_digest(files))


def _settings(spec: ModelSpec) -> dict[str, Any]:
    settings = spec.skeleton().config.get_text_config().to_dict()  # a model may fill in its config as it is built
    return {name: value for name, value in settings.items() if not _INCIDENTAL.search(name)}


def _same_weights(own: TensorSource, original: TensorSource) -> bool:
    if not own.packed_bytes or own.shape != original.shape or not original.has_numbers:
        return same_numbers(own, original)
    tiles = ((tile.cpu(), original.rows(start, start + len(tile)).cpu()) for start, tile in own.tiles())
    return all(torch.dist(one, other) <= _REQUANTISED * one.norm() for one, other in tiles)


def _lasting_name(name: str) -> str:
    """It holds in any working folder. A GGUF file keeps its own name, by which its other parts are found."""
    path = Path(name)
    if path.is_file():
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else name
