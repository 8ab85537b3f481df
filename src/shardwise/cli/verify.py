"""`shardwise verify`."""

import json
from dataclasses import asdict

from shardwise.api.opening import open_model
from shardwise.api.verify import verify
from shardwise.cli.announce import job
from shardwise.cli.starting import Reporting
from shardwise.errors import ReportedError
from shardwise.machine.group import Group
from shardwise.machine.process import process_settings
from shardwise.options.model import ModelOptions


@process_settings()
def run(model: str, loading: ModelOptions, reporting: Reporting) -> None:
    checks = []
    with job(reporting, Group(), forecast=False) as announce:
        checks = verify(open_model(model, loading, dry_run=reporting.dry_run), loading, announce)
        if reporting.json:
            print(json.dumps({"passed": all(check.passed for check in checks), "checks": list(map(asdict, checks))}))
        for check in () if reporting.json else checks:
            print(
                f"{check.name}: {'same' if check.passed else 'DIFFERENT'}, relative difference {check.difference:.1e}"
            )
    if failed := [check for check in checks if not check.passed]:
        where = f" The first block that differs is {failed[0].first_block}." if failed[0].first_block else ""
        raise ReportedError(
            f"This layout differs from the plain run in its {failed[0].name}.{where}\n"
            "Try --dtype float32, another --device, and SHARDWISE_KERNELS=off, to see which part is at fault."
        )
