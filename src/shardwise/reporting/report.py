"""`report.html`: a run's curves, plan and data in one file that needs no network and runs no script."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import yaml

from shardwise.checkpoint import atomic
from shardwise.errors import ShardwiseError
from shardwise.reporting.charts import Chart, Point, chart
from shardwise.reporting.plan_view import placements
from shardwise.reporting.summary import RunSummary
from shardwise.sizes import format_size
from shardwise.training.metrics import METRICS_FILE, read_metrics

logger = logging.getLogger(__name__)

Lines = Sequence[Mapping[str, Any]]

_SECONDS_BETWEEN_WRITES = 60


@contextmanager
def kept_current(folder: Path, run: RunSummary) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. The report is also written however the run ends."""
    written = time.monotonic()

    def write() -> None:
        nonlocal written
        try:
            atomic.write_text(folder / "report.html", render(run, read_metrics(folder / METRICS_FILE)))
        except ShardwiseError as error:  # a full disk, which the run itself reports if it matters
            logger.debug("%s", error)
        written = time.monotonic()

    try:
        yield lambda: write() if time.monotonic() - written > _SECONDS_BETWEEN_WRITES else None
    finally:
        write()


def render(run: RunSummary, lines: Lines) -> str:
    loader = jinja2.PackageLoader("shardwise.reporting", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.filters |= {"size": format_size, "grouped": "{:,}".format}
    return pages.get_template("report.html.jinja").render(
        run=run,
        latest={name: value for line in lines for name, value in line.items()},
        tokens=sum(line.get("tokens", 0) for line in lines),
        seconds=sum(line.get("seconds", 0) for line in lines),
        charts=list(filter(None, _charts(run, lines))),
        placements=placements(run.plan),
        recipe=yaml.safe_dump(dict(run.settings), sort_keys=False, allow_unicode=True),
    )


def _charts(run: RunSummary, lines: Lines) -> Iterator[Chart | None]:
    def curve(key: str) -> list[Point]:
        return [(line["step"], line[key]) for line in lines if key in line]

    yield chart("Loss", {"training": curve("loss"), "evaluation": curve("eval_loss")})
    for title, prefix, sources in (("Training", "train", run.sources), ("Evaluation", "eval", run.held_out)):
        curves = {source.name: curve(f"{prefix}_{source.name}_loss") for source in sources}
        yield chart(f"{title} loss by source", curves) if len(curves) > 1 else None
    yield chart("Learning rate", {"": curve("learning_rate")})
    yield chart("Gradient norm, before clipping", {"": curve("grad_norm")})
    speeds = [(line["step"], line["tokens"] / line["seconds"]) for line in lines if line.get("seconds")]
    yield chart("Supervised tokens a second", {"": speeds})
