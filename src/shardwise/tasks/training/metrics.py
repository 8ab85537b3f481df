"""Where a run's numbers go: `metrics.jsonl`, and any trackers."""

import inspect
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardwise.errors import explaining, import_extra
from shardwise.machine.atomic import writing
from shardwise.machine.user_code import UserCodeFailed, name_of, user_code
from shardwise.options.training import RunOptions

logger = logging.getLogger(__name__)

METRICS_FILE, COMPLETIONS_FILE, ANSWERS_FILE = LINE_FILES = "metrics.jsonl", "completions.jsonl", "answers.jsonl"
_TRACKER_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}

Line = dict[str, Any]
Callback = Callable[[Line], object]


@dataclass
class MetricsLog:
    """Takes what the loop has to tell. On all processes but the first it has nowhere to put it."""

    sinks: Sequence[Callback] = ()
    callbacks: Sequence[Callback] = ()
    folder: Path | None = None
    wants_end: bool = False
    """Whether a callback has asked for the run to end."""
    failure: UserCodeFailed | None = None

    def record(self, line: Line) -> None:
        self.keep(METRICS_FILE, line)
        for sink in self.sinks:
            sink(line)
        for callback in self.callbacks:
            try:
                self._call(callback, line)
            except UserCodeFailed as error:  # the loop saves the run first
                self.failure = self.failure or error

    def _call(self, callback: Callback, line: Line) -> None:
        name = name_of(callback)
        with user_code(f"the callback {name}"):
            result = callback(dict(line))
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
            raise UserCodeFailed(f"the callback {name} gave a {type(result).__name__}, which is never run.")
        # Only a boolean counts, be it Python's, NumPy's or torch's. A count of bytes written, for one, does not.
        if (result.tolist() if hasattr(result, "tolist") else result) is True and not self.wants_end:
            self.wants_end = True
            logger.warning("The run ends here, because the callback %s returned True.", name)

    def keep(self, file: str, line: Line) -> None:
        if self.folder is not None:
            with writing(self.folder / file), (self.folder / file).open("a") as stream:
                stream.write(json.dumps(line) + "\n")


def metrics_of_step(lines: Iterable[Line], step: int) -> Line:
    """Joins the line of a step with that of its evaluation."""
    return {"step": step} | {name: value for line in lines if line["step"] == step for name, value in line.items()}


def read_metrics(path: Path) -> list[Line]:
    """A line that a kill or a full disk cut short is left out."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def import_trackers(options: RunOptions) -> dict[str, Any]:
    return {name: import_extra(_TRACKER_MODULES[name], name) for name in options.report_to}


def trackers(
    stack: ExitStack, folder: Path, options: RunOptions, run_id: str, settings: Mapping[str, Any], start: int
) -> Iterator[Callback]:
    """Each continues the run that has this id, from the step after `start`, until the `stack` is closed."""
    modules = import_trackers(options)
    if "tensorboard" in modules:
        writer = modules["tensorboard"].SummaryWriter(folder / "tensorboard", purge_step=start + 1 if start else 0)
        yield partial(_to_tensorboard, stack.enter_context(writer))
    if "wandb" in modules:
        name = options.run_name or folder.resolve().name
        run = stack.enter_context(_wandb_run(modules["wandb"], folder, run_id, name, settings))
        yield lambda line: run.log(_encodable(line))


def _encodable(line: Line) -> Line:
    return {name.encode(errors="backslashreplace").decode(): value for name, value in line.items()}


def _to_tensorboard(writer: Any, line: Line) -> None:
    for name, value in _encodable(line).items():
        if name != "step":
            writer.add_scalar(name, value, line["step"])


def _wandb_run(wandb: Any, folder: Path, run_id: str, name: str, settings: Mapping[str, Any]) -> Any:
    with explaining("wandb cannot start", "Run wandb login, or set WANDB_MODE=offline.", wandb.Error):
        run = wandb.init(id=run_id, resume="allow", name=name, dir=folder, config=dict(settings), allow_val_change=True)
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back to a checkpoint's
    return run
