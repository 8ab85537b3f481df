"""`shardwise verify`."""

import json
from dataclasses import asdict

from shardwise.api.verify import verify
from shardwise.cli.announce import job, open_for
from shardwise.cli.starting import Command
from shardwise.errors import ReportedError
from shardwise.machine.process import process_settings


@process_settings()
def run(command: Command) -> None:
    checks = []
    with job(command.reporting, forecast=False) as announce:
        checks = verify(open_for(command), command.loading, announce)
        if command.reporting.json:
            print(json.dumps({"passed": all(check.passed for check in checks), "checks": list(map(asdict, checks))}))
        for check in () if command.reporting.json else checks:
            verdict = "same" if check.passed else "DIFFERENT"
            print(f"{check.name}: {verdict}, relative difference {check.difference:.1e}")
    if failed := [check for check in checks if not check.passed]:
        where = f" The first block that differs is {failed[0].first_block}." if failed[0].first_block else ""
        raise ReportedError(
            f"This layout differs from the plain run in its {failed[0].name}.{where}\n"
            "Try --dtype float32, another --device, and SHARDWISE_KERNELS=off, to see which part is at fault."
        )
