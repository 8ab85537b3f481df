"""`shardwise plan`."""

from dataclasses import replace

from shardwise.api.plan import forecast
from shardwise.cli.announce import job
from shardwise.cli.starting import Reporting
from shardwise.machine.group import Group
from shardwise.options.planning import PlanOptions


def run(model: str, options: PlanOptions, reporting: Reporting) -> None:
    with job(replace(reporting, dry_run=True), Group()) as announce:
        announce(forecast(model, options, advises=True))
