"""Keeps each model's answers apart in lm-evaluation-harness's cache, which is keyed by the request alone."""

import hashlib
import json
import logging
from typing import Any

from shardwise import migrations
from shardwise.compat import Tokenizer
from shardwise.model.identity import model_identity
from shardwise.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_SHARED_TABLE = "unnamed"  # sqlitedict's default, which the harness uses for every model


def use_own_table(database: Any, spec: ModelSpec, tokenizer: Tokenizer, settings: object) -> None:
    """Points the harness's open SqliteDict at the table of this model and these settings, in the same file."""
    generation = spec.generation_config.to_diff_dict()
    described = [model_identity(spec, tokenizer), generation, tokenizer.encode("a"), settings]
    table = "model_" + hashlib.sha256(json.dumps(described, default=str, sort_keys=True).encode()).hexdigest()[:32]
    tables = [name for (name,) in database.conn.select("SELECT name FROM sqlite_master WHERE type = 'table'")]
    if table not in tables and (earlier := migrations.answers_table(tables, spec, tokenizer, settings)):
        database.conn.execute(f'ALTER TABLE "{earlier}" RENAME TO "{table}"')
    database.conn.execute(f'CREATE TABLE IF NOT EXISTS "{table}" (key TEXT PRIMARY KEY, value BLOB)')
    if database.tablename == _SHARED_TABLE and (count := len(database)):
        logger.warning(
            "%s holds %d answers that do not say which model gave them. They are kept, and not used.",
            *(database.filename, count),
        )
    database.tablename = table
    database.commit()
