"""Turns an adapter, a checkpoint or any other model into a plain model folder."""

from pathlib import Path

import torch

from shardwise.api.opening import open_model
from shardwise.checkpoint import atomic
from shardwise.errors import ShardwiseError
from shardwise.model.export import write_model
from shardwise.options.model import ModelOptions


def export(model: str, output: Path, save_dtype: str, options: ModelOptions) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ShardwiseError(f"{output} is not an empty folder, and exporting would replace it. Name a new one.")
    opened = open_model(model, options)
    # Staged inside, because the folder itself may be a mount point, which cannot be replaced.
    staged = output / "unfinished"
    with atomic.new_folder(staged) as partial:
        write_model(partial, opened.blueprint, opened.tokenizer, getattr(torch, save_dtype))
    for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
        path.rename(output / path.name)
    staged.rmdir()
