"""What every command that runs a model does around its work: show the plan, and then the measured peak."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardwise.api.opening import Opened, open_model
from shardwise.api.reporting.plan_view import show_plan
from shardwise.api.session import Session
from shardwise.cli.starting import Command, Reporting
from shardwise.machine.devices import HOST, peak_memory
from shardwise.machine.group import Group
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit
from shardwise.sizes import format_size

logger = logging.getLogger(__name__)


class _DryRunOver(Exception):
    pass


@contextmanager
def job(reporting: Reporting, group: Group | None = None, *, forecast: bool = True) -> Iterator[Callable[[Plan], None]]:
    """Gives the function to call with each plan, before any weight is read for it."""
    plans: list[Plan] = []
    output = sys.stdout

    def show_dry_run(plan: Plan) -> None:
        if reporting.json:
            print(json.dumps(plan.timed().summary()), file=output)
        else:
            show_plan(plan, output, reasons=True)

    def announce(plan: Plan) -> None:
        if reporting.dry_run:
            show_dry_run(plan)
            raise _DryRunOver
        if not plans or plans[-1].places != plan.places:
            show_plan(plan, sys.stderr)
        plans.append(plan)

    try:
        yield announce
    except _DryRunOver:
        return
    except DoesNotFit as error:
        if reporting.dry_run:
            show_dry_run(error.plan)
        raise
    if plans:
        _report_peaks(plans, group or Group(), forecast and all(plan.traced for plan in plans))


def _report_peaks(plans: list[Plan], group: Group, forecast: bool) -> None:
    budgets = plans[-1].budgets
    here = group.all_gather({device: peak_memory(device) or 0 for device in budgets})[: group.local_size]
    for device, budget in budgets.items():
        peaks = [each.get(device, 0) for each in here]
        if total := sum(peaks) + group.launcher_bytes * (device == HOST):
            figures = [f"{format_size(total)} measured"]
            figures += [f"{format_size(max(plan.peak_bytes[device] for plan in plans))} forecast"] * forecast
            each = f" By rank: {', '.join(map(format_size, peaks))}." if device == HOST and group.size > 1 else ""
            logger.info("Peak memory on %s: %s, %s allowed.%s", device, ", ".join(figures), format_size(budget), each)


def open_for(command: Command) -> Opened:
    return open_model(command.model, command.loading, dry_run=command.reporting.dry_run)


@contextmanager
def session_for(group: Group, command: Command, opened: Opened | None = None) -> Iterator[Session]:
    """Runs a `job` on the command's model, or on one that the caller has opened and changed."""
    opened, dry_run = opened or open_for(command), command.reporting.dry_run
    with job(command.reporting, group) as announce:
        yield Session(opened, command.loading, announce, group, always_trace=dry_run, hardware=command.hardware)
