"""`report.html`: a run's curves, plan and data in one file that needs no network and runs no script."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from shardwise.api.reporting.charts import Chart, Curve, chart
from shardwise.api.reporting.plan_view import placements
from shardwise.data.dataset import Dataset
from shardwise.errors import ShardwiseError
from shardwise.machine import atomic
from shardwise.planning.plan import Plan
from shardwise.sizes import format_size
from shardwise.tasks.training.metrics import METRICS_FILE, Line, read_metrics

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 60
_OF_OBJECTIVES = {
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "reward": "Reward",
    "reward_std": "Standard deviation of a prompt's rewards",
    "completion_length": "Completion length",
}


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("shardwise.api.reporting", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters |= {"size": format_size, "grouped": "{:,}".format}
    return pages.get_template("report.html.jinja")


@dataclass
class Report:
    folder: Path
    name: str
    settings: Mapping[str, Any]
    """These are spelt as in the recipe."""
    plan: Plan
    sources: Sequence[Dataset]
    held_out: Sequence[Dataset]
    steps: int
    """The whole run has this many steps."""
    exported: Line = field(default_factory=dict)
    """The metrics of the step that was exported, once there is one."""

    def __post_init__(self) -> None:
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
        try:
            atomic.write_text(self.folder / "report.html", self._page())
        except ShardwiseError as error:  # such as a full disk; training reports that when its own writes fail
            logger.debug("%s", error)
        self._written = time.monotonic()

    def _page(self) -> str:
        recipe = yaml.safe_dump(dict(self.settings), sort_keys=False, allow_unicode=True)
        charts = list(filter(None, self._charts()))
        return _template().render(run=self, charts=charts, placements=placements(self.plan), recipe=recipe)

    def _charts(self) -> Iterator[Chart | None]:
        curves = self._curves
        yield chart("Loss", {"training": curves["loss"], "evaluation": curves["eval_loss"]})
        for title, prefix, sources in (("Training", "train", self.sources), ("Evaluation", "eval", self.held_out)):
            each = {source.name: curves[f"{prefix}_{source.name}_loss"] for source in sources}
            yield chart(f"{title} loss by source", each) if len(each) > 1 else None
        for name, title in _OF_OBJECTIVES.items():
            yield chart(title, {"training": curves[name], "evaluation": curves[f"eval_{name}"]})
        yield chart("Learning rate", {"": curves["learning_rate"]})
        yield chart("Gradient norm, before clipping", {"": curves["grad_norm"]})
        yield chart("Supervised tokens a second", {"": curves["speed"]})
