"""`report.html`: a run's curves, plan and data in one file that needs no network and runs no script."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import jinja2
import yaml

from shardwise.api.reporting.plan_view import placements
from shardwise.api.train_setup import TrainingSetup
from shardwise.errors import ShardwiseError
from shardwise.machine import atomic
from shardwise.planning.plan import Plan
from shardwise.sizes import format_size
from shardwise.tasks.training.metrics import ANSWERS_FILE, METRICS_FILE, Line, read_metrics

logger = logging.getLogger(__name__)

Point = tuple[float, float]

_MOST_POINTS = 400  # of a curve, so that a long run takes no more memory than a short one
_SECONDS_BETWEEN_WRITES = 60
_OF_OBJECTIVES = {
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "reward": "Reward",
    "reward_std": "Standard deviation of a prompt's rewards",
    "completion_length": "Completion length",
}
_LOADER = jinja2.PackageLoader("shardwise.api.reporting", "")
_PAGES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
_PAGES.filters |= {"size": format_size, "grouped": "{:,}".format}


class Curve:
    """Each point is the mean of consecutive steps. When there are too many points, the steps in each are doubled."""

    def __init__(self) -> None:
        self._sums: list[tuple[float, float, int]] = []
        self._run = 1

    def add(self, step: float, value: float) -> None:
        if not math.isfinite(value):
            return
        steps, values, count = self._sums.pop() if self._sums and self._sums[-1][2] < self._run else (0, 0, 0)
        if len(self._sums) == _MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums, self._run = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs], 2 * self._run
        self._sums.append((steps + step, values + value, count + 1))

    @property
    def points(self) -> list[Point]:
        return [(steps / count, values / count) for steps, values, count in self._sums]


class Axis:
    def __init__(self, values: Sequence[float], least_step: float = 0.0) -> None:
        low, high = min(values), max(values)
        if high - low <= 1e-6 * abs(high):
            low, high = (0.0, 2 * high) if high > 0 else (low - 1, high + 1)
        rough = max((high - low) / 5, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        self.ticks = [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]

    def percent(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


class Chart:
    def __init__(self, title: str, curves: Mapping[str, Curve]) -> None:
        """Curves that have no points are left out, and at least one must have some."""
        self.title, self.curves = title, {name: curve.points for name, curve in curves.items() if curve.points}
        steps, values = zip(*(point for points in self.curves.values() for point in points), strict=True)
        self.x, self.y = Axis([0, *steps], least_step=1), Axis(values)


class Report:
    def __init__(self, setup: TrainingSetup, plan: Plan, steps: int) -> None:
        """The whole run has this many `steps`."""
        self.folder, self.plan, self.steps = setup.folder.path, plan, steps
        self.name = setup.options.run_name or self.folder.resolve().name
        self.sources, self.held_out = setup.data.mixture.sources, setup.data.held_out
        self.settings = setup.resume_check.identity.settings
        self.exported = Line()
        """The metrics of the step that was exported, once there is one."""
        self._curves, self.latest = defaultdict[str, Curve](Curve), Line()
        self.tokens, self.seconds, self._written = 0, 0.0, time.monotonic()
        for line in read_metrics(self.folder / METRICS_FILE):
            self.add(line)

    def add(self, line: Line) -> None:
        self.latest |= line
        self.tokens, self.seconds = self.tokens + line.get("tokens", 0), self.seconds + line.get("seconds", 0)
        speed = {"speed": line["tokens"] / line["seconds"]} if line.get("seconds") else {}
        for name, value in (line | speed).items():
            self._curves[name].add(line["step"], value)
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        recipe = yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True)
        answers, template = read_metrics(self.folder / ANSWERS_FILE), _PAGES.get_template("report.html.jinja")
        titled = self._titled_curves(answers[-1]["scores"] if answers else {})
        charts = [Chart(title, curves) for title, curves in titled if any(each.points for each in curves.values())]
        page = template.render(run=self, charts=charts, places=placements(self.plan), recipe=recipe, answers=answers)
        try:
            atomic.write_text(self.folder / "report.html", page)
        except ShardwiseError as error:  # such as a full disk; training reports that when its own writes fail
            logger.debug("%s", error)
        self._written = time.monotonic()

    def _titled_curves(self, scores: Line) -> Iterator[tuple[str, dict[str, Curve]]]:
        curves = self._curves
        yield "Loss", {"training": curves["loss"], "evaluation": curves["eval_loss"]}
        yield from ((key.replace("eval_", "Held-out ", 1), {"": curves[key]}) for key in scores)
        for title, prefix, sources in (("Training", "train", self.sources), ("Evaluation", "eval", self.held_out)):
            if len(sources) > 1:
                yield f"{title} loss by source", {each.name: curves[f"{prefix}_{each.name}_loss"] for each in sources}
        for name, title in _OF_OBJECTIVES.items():
            yield title, {"training": curves[name], "evaluation": curves[f"eval_{name}"]}
        yield "Learning rate", {"": curves["learning_rate"]}
        yield "Gradient norm, before clipping", {"": curves["grad_norm"]}
        yield "Supervised tokens a second", {"": curves["speed"]}
