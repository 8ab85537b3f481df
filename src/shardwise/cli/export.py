"""`shardwise export`."""

import json
from pathlib import Path

from shardwise.api.export import export_as_folder, export_as_gguf, quantising
from shardwise.cli.announce import job
from shardwise.cli.starting import Command
from shardwise.errors import ShardwiseError
from shardwise.machine.process import process_settings


@process_settings()
def run(command: Command, output: Path, dtype: str, kind: str, merge: bool) -> None:
    model, loading, reporting = command.model, command.loading, command.reporting
    with job(reporting) as announce:
        if (is_file := output.name.lower().endswith(".gguf")) and dtype == "auto":
            precision = export_as_gguf(model, output, kind, merge, loading, announce, reporting.dry_run)
        elif not is_file and merge and kind == "auto":
            precision = export_as_folder(model, output, dtype, loading, announce, reporting.dry_run)
        else:
            raise ShardwiseError("--gguf-type and --no-merge are only for a FILE.gguf, and --save-dtype for a folder.")
        line = f"Wrote {output} in {precision}."
        if merge and precision in ("f16", "bf16"):
            line += f" To quantise it: {quantising(output, 'Q4_K_M')}"
        print(json.dumps({"output_dir": str(output)}) if reporting.json else line)
