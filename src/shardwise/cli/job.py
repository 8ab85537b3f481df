"""What every command that runs a model does around its work: show the plan, and then the measured peak."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardwise.api.language_model import LanguageModel
from shardwise.api.opening import DoesNotFit, open_model
from shardwise.cli.plan_view import show_plan
from shardwise.hardware import peak_memory
from shardwise.options.model import ModelOptions
from shardwise.planning.plan import Plan
from shardwise.sizes import format_size

if TYPE_CHECKING:
    from shardwise.cli.commands import Reporting

logger = logging.getLogger(__name__)


class _DryRunOver(Exception):
    pass


@contextmanager
def job(reporting: "Reporting") -> Iterator[Callable[[Plan], None]]:
    """Gives the function to call with each plan, before any weight is read for it."""
    plans: list[Plan] = []

    def show_dry_run(plan: Plan) -> None:
        if reporting.json:
            print(json.dumps(plan.summary()))
        else:
            show_plan(plan, sys.stdout)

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
    for device, budget in plans[-1].budgets.items() if plans else ():
        if (peak := peak_memory(device)) is not None:
            planned = max(plan.peak_bytes[device] for plan in plans)
            sizes = map(format_size, (peak, planned, budget))
            logger.info("Peak memory on %s: %s measured, %s planned, %s allowed.", device, *sizes)


def open_for(model: str, options: ModelOptions, announce: Callable[[Plan], None]) -> LanguageModel:
    return LanguageModel(open_model(model, options), options, announce)
