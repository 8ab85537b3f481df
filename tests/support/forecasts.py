"""Runs jobs on simulated devices, and holds what they really allocate to their plans."""

import re
from contextlib import contextmanager
from unittest import mock

from shardwise.planning.planner import Planner
from shardwise.sizes import parse_size
from tests.support.simulated import memory


@contextmanager
def held_to_forecast(*, traced=False):
    """Gives a dict, which at the end has each device's measured peak and its forecast, less the allocator's share."""
    plans, results, real = [], {}, Planner.plan

    def plan(planner, *arguments, **options):
        planner._always_trace |= traced
        plans.append(real(planner, *arguments, **options))
        return plans[-1]

    with mock.patch.object(Planner, "plan", plan), memory.limited({}) as peaks:
        yield results
    assert all(each.fits for each in plans)
    for device, peak in peaks().items():  # Outside `memory.caching`, nothing fragments.
        uses = [each.memory_by_use[device] for each in plans]
        results[device] = peak, max(sum(each.values()) - each.get("allocator", 0) for each in uses)
        assert peak <= results[device][1], f"{device} held {peak} bytes, and the forecast was {uses}"
    assert results


def offered_budgets(error):
    offered = {device: parse_size(size) for device, size in re.findall(r"--max-memory (sim:\d)=(\w+)", str(error))}
    assert offered, error
    return offered
