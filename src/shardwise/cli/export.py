"""`shardwise export`."""

import json
import sys
from pathlib import Path

from shardwise.api.export import Export
from shardwise.api.reporting.plan_view import show_plan
from shardwise.cli.announce import job
from shardwise.cli.starting import Reporting
from shardwise.machine.process import process_settings
from shardwise.options.model import ModelOptions


@process_settings()
def run(model: str, output: Path, save_dtype: str, loading: ModelOptions, reporting: Reporting) -> None:
    with job(reporting) as announce:
        export = Export(model, output, save_dtype, loading, dry_run=reporting.dry_run)
        result = {"output_dir": str(output)}
        if not reporting.dry_run:
            announce(export.plan)
            export.write()
        elif reporting.json:
            result |= export.plan.timed().summary()
        else:
            show_plan(export.plan, sys.stdout)
        line = f"{'Would write' if reporting.dry_run else 'Wrote'} {output} in {export.precision}."
        print(json.dumps(result) if reporting.json else line)
