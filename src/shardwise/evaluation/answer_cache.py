"""Keeps each model's answers apart in lm-evaluation-harness's cache, which is keyed by the request alone."""

import hashlib
import json
import logging
from typing import Any

import torch

from shardwise.hf_internals import Tokenizer
from shardwise.model.spec import ModelSpec
from shardwise.progress import tracked
from shardwise.weights.open_file import check_mapped_files

logger = logging.getLogger(__name__)

_SHARED_TABLE = "unnamed"  # sqlitedict's default, which the harness uses for every model
_NOT_ABOUT_ANSWERS = ("_name_or_path", "transformers_version", "_commit_hash")


def answers_key(spec: ModelSpec, tokenizer: Tokenizer, settings: object) -> str:
    """A hash of all that decides an answer, wherever the model is stored. It reads every weight, a tile at a time."""
    configs = [
        {key: value for key, value in config.to_dict().items() if key not in _NOT_ABOUT_ANSWERS}
        for config in (spec.config, spec.generation_config)
    ]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    tokens = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    described = [settings, configs, tokens, tokenizer.special_tokens_map]
    digest = hashlib.sha256(json.dumps(described, default=str).encode())
    for source in tracked("Hashing weights", dict.fromkeys(spec.sources.values())):
        for _, tile in source.tiles():
            digest.update(tile.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    check_mapped_files()
    return digest.hexdigest()[:32]


def use_own_table(database: Any, key: str) -> None:
    """Point the harness's open SqliteDict at a table for this key, in the same file."""
    table = f"answers_{key}"
    if database.tablename == table:
        return
    database.conn.execute(f'CREATE TABLE IF NOT EXISTS "{table}" (key TEXT PRIMARY KEY, value BLOB)')
    if database.tablename == _SHARED_TABLE and (count := len(database)):
        logger.warning(
            "%s holds %d answers that do not say which model gave them, and they are used. "
            "If that was another model, or had other settings, delete the file or name another cache.",
            *(database.filename, count),
        )
        database.conn.execute(f'INSERT OR IGNORE INTO "{table}" SELECT key, value FROM "{_SHARED_TABLE}"')
    database.tablename = table
    database.commit()
