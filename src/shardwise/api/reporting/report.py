"""`report.html`: a run's curves, plan and data in one file that needs no network and runs no script."""

import logging
import time
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from shardwise.api.reporting.charts import Chart, chart
from shardwise.api.reporting.history import History
from shardwise.api.reporting.plan_view import placements
from shardwise.api.reporting.summary import RunSummary
from shardwise.errors import ShardwiseError
from shardwise.machine import atomic
from shardwise.sizes import format_size
from shardwise.tasks.training.metrics import METRICS_FILE, Line, metrics_of_step, read_metrics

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


class Report:
    def __init__(self, folder: Path, run: RunSummary) -> None:
        self._path, self._run, self._written = folder / "report.html", run, time.monotonic()
        self.history = History()
        self._exported: Line | None = None
        for line in read_metrics(folder / METRICS_FILE):
            self.history.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        self.history.add(line)
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.write()

    def add_export(self, step: int) -> Line:
        """Makes the report name the step that was exported, and returns that step's metrics."""
        self._exported = metrics_of_step(read_metrics(self._path.with_name(METRICS_FILE)), step)
        return self._exported

    def write(self) -> None:
        try:
            atomic.write_text(self._path, self._page())
        except ShardwiseError as error:  # such as a full disk; training reports that when its own writes fail
            logger.debug("%s", error)
        self._written = time.monotonic()

    def _page(self) -> str:
        return _template().render(
            **vars(self.history),
            run=self._run,
            exported=self._exported,
            charts=list(filter(None, self._charts())),
            placements=placements(self._run.plan),
            recipe=yaml.safe_dump(dict(self._run.settings), sort_keys=False, allow_unicode=True),
        )

    def _charts(self) -> Iterator[Chart | None]:
        run, curves = self._run, self.history.curves
        yield chart("Loss", {"training": curves["loss"], "evaluation": curves["eval_loss"]})
        for title, prefix, sources in (("Training", "train", run.sources), ("Evaluation", "eval", run.held_out)):
            each = {source.name: curves[f"{prefix}_{source.name}_loss"] for source in sources}
            yield chart(f"{title} loss by source", each) if len(each) > 1 else None
        for name, title in _OF_OBJECTIVES.items():
            yield chart(title, {"training": curves[name], "evaluation": curves[f"eval_{name}"]})
        yield chart("Learning rate", {"": curves["learning_rate"]})
        yield chart("Gradient norm, before clipping", {"": curves["grad_norm"]})
        yield chart("Supervised tokens a second", {"": curves["speed"]})
