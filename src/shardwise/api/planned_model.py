"""Plans a model's layout for each call, and again if an accelerator runs out of memory."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property

from shardwise.api.opening import arithmetic_dtype
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.capabilities import current_device
from shardwise.machine.process import hold
from shardwise.model.spec import ModelSpec
from shardwise.planning.plan import Places, Plan
from shardwise.planning.planner import Planner
from shardwise.planning.site import Site
from shardwise.planning.workloads.base import Workload
from shardwise.runtime.runner import BatchLimit, Runner, retrying

logger = logging.getLogger(__name__)


class PlannedModel(LoadedModel):
    plan: Plan

    def __init__(self, spec: ModelSpec, site: Site, on_plan: Callable[[Plan], None] | None = None) -> None:
        super().__init__(spec, arithmetic_dtype(site))
        self.site, self._on_plan, self._warn_once = site, on_plan, cache(logger.warning)
        self.kept = Counter[str]()
        """Counts the bytes on each device that stay allocated between calls."""

    @cached_property
    def planner(self) -> Planner:
        return self.new_planner(self.site)

    @property
    def _whole_places(self) -> Places | None:
        return self.places if len(self.places) == len(self.root.structure.units) else None

    def nearest(self, work: Workload, besides: Counter[str]) -> Plan:
        """Plans this work as `runner` would, whether it fits or not, and moves nothing."""
        return self.planner.nearest(work, self._whole_places, self.kept + besides)

    def runner(self, work: Workload, besides: Counter[str]) -> Runner:
        """Lays the model out for this work. `besides` reserves bytes on each device."""
        held = self.kept + besides

        def plan_for_less() -> None:
            logger.warning("An accelerator ran out of memory. Planning again with less.")
            self.planner.tighten(self.plan)
            self._choose(work, held)

        def lay_out() -> BatchLimit:
            (runner,) = retrying(lambda: [self.apply(self.plan)], plan_for_less)
            return runner.limit

        def make_room() -> BatchLimit:
            plan_for_less()
            return lay_out()

        self.planner.begin_call()
        self._choose(work, held)
        return Runner(self.root, self.context, lay_out(), make_room=make_room)

    def _choose(self, work: Workload, held: Counter[str]) -> None:
        plan = self.planner.plan(work, self._whole_places, held)
        if self._on_plan is not None:
            self._on_plan(plan)
        if plan.unused:
            self._warn_once("%s", plan.unused)
        self.plan = plan
        hold(current_device(plan.first_device))  # or pinned memory would put a context on the first GPU
