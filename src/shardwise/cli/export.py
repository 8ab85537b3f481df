"""`shardwise export`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.api.exporting import export
from shardwise.api.opening import open_model
from shardwise.options.model import ModelOptions

if TYPE_CHECKING:
    from shardwise.cli.commands import Reporting


def run(model: str, output: Path, save_dtype: str, loading: ModelOptions, reporting: "Reporting") -> None:
    if reporting.dry_run:
        open_model(model, loading)
    else:
        export(model, output, save_dtype, loading)
    line = f"{'Would write' if reporting.dry_run else 'Wrote'} {output} in {save_dtype}."
    print(json.dumps({"output_dir": str(output)}) if reporting.json else line)
