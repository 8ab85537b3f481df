"""`shardwise export`."""

import json
from pathlib import Path

from shardwise.api.export import export
from shardwise.api.opening import open_model
from shardwise.cli.starting import Reporting
from shardwise.machine.process import process_settings
from shardwise.model.quantise import scheme_of
from shardwise.options.model import ModelOptions


@process_settings()
def run(model: str, output: Path, save_dtype: str, loading: ModelOptions, reporting: Reporting) -> None:
    if reporting.dry_run:
        open_model(model, loading)
    else:
        export(model, output, save_dtype, loading)
    kind = f"{scheme.bits} bits" if (scheme := scheme_of(loading)) else save_dtype
    line = f"{'Would write' if reporting.dry_run else 'Wrote'} {output} in {kind}."
    print(json.dumps({"output_dir": str(output)}) if reporting.json else line)
