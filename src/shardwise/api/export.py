"""Turns an adapter, a checkpoint or any other model into a plain model folder."""

from dataclasses import replace
from pathlib import Path

import torch

from shardwise.api.merging import report_merge
from shardwise.api.opening import Opened, open_model
from shardwise.data.tokens import encode_prompt
from shardwise.errors import ShardwiseError
from shardwise.examples import Example
from shardwise.files import atomic
from shardwise.model.adapter_files import training_quantisation
from shardwise.model.export import write_model
from shardwise.model.quantise import quantised, scheme_in, scheme_of
from shardwise.options.model import ModelOptions
from shardwise.verification.comparison import SAMPLE_TEXT


def export(model: str, output: Path, save_dtype: str, options: ModelOptions) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ShardwiseError(f"{output} is not an empty folder, and exporting would replace it. Name a new one.")
    opened = open_model(model, options, quantise=False)
    packed = scheme_of(options) is not None
    result = quantised(opened.spec, options, with_adapter=True)
    # Staged inside, because the folder itself may be a mount point, which cannot be replaced.
    staged = output / "unfinished"
    with atomic.new_folder(staged) as partial:
        write_model(partial, result, opened.tokenizer, getattr(torch, save_dtype), packed=packed)
    for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
        path.rename(output / path.name)
    staged.rmdir()
    if len(opened.folders) > 1:
        _report(opened, output, options)


def _report(opened: Opened, output: Path, options: ModelOptions) -> None:
    """Without quantisation a merge is exact, and there is nothing to say."""
    stored, written = scheme_in(opened.spec), scheme_of(options)
    adapted = quantised(opened.spec, training_quantisation(opened.folders[0]) or options)
    if scheme_in(adapted) is None:
        return
    into = f"the dequantised weights of its {stored.bits}-bit base" if stored else "its base's unquantised weights"
    into += f", and the sum is quantised to {written.bits} bits" if written else ""
    ids = encode_prompt(opened.tokenizer, SAMPLE_TEXT)[: getattr(adapted.config, "max_position_embeddings", None)]
    report_merge(replace(opened, spec=adapted), into, output, [Example(ids, ids)], "a sample sentence", options)
