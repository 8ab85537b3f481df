"""`shardwise plan`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from shardwise.api.forecasting import forecast
from shardwise.cli.job import job
from shardwise.group import Group
from shardwise.options.planning import PlanOptions

if TYPE_CHECKING:
    from shardwise.cli.commands import Reporting


def run(model: str, options: PlanOptions, reporting: "Reporting") -> None:
    with job(replace(reporting, dry_run=True), Group()) as announce:
        announce(forecast(model, options))
