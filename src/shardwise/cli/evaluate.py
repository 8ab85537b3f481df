"""`shardwise eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.cli.job import job, open_for
from shardwise.data.text_files import read_chunks
from shardwise.options.evaluation import WindowOptions
from shardwise.options.model import ModelOptions

if TYPE_CHECKING:
    from shardwise.cli.commands import Reporting


def run(
    model: str,
    text: Path,
    encoding: str,
    options: WindowOptions,
    loading: ModelOptions,
    reporting: "Reporting",
) -> None:
    next(read_chunks(text, encoding), None)  # a bad file is refused before the model is fetched
    with job(reporting) as announce:
        found = open_for(model, loading, announce)._perplexity(read_chunks(text, encoding), options)
        line = f"perplexity {found.perplexity:.3f}, loss {found.loss:.4f}, {found.tokens:,} tokens"
        print(json.dumps(asdict(found)) if reporting.json else line)
