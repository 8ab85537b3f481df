"""Where a run's numbers go: `metrics.jsonl`, and any trackers."""

import inspect
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwise.errors import ShardwiseError, first_line, import_extra
from shardwise.machine.atomic import writing
from shardwise.machine.user_code import UserCodeFailed, name_of, user_code
from shardwise.options.training import RunOptions

logger = logging.getLogger(__name__)

METRICS_FILE, COMPLETIONS_FILE, ANSWERS_FILE = LINE_FILES = "metrics.jsonl", "completions.jsonl", "answers.jsonl"
_TRACKER_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}

Line = dict[str, Any]
Record = Callable[[Line], None]
Callback = Callable[[Line], object]


@dataclass
class MetricsLog:
    """Takes what the loop has to tell. On all processes but the first it has nowhere to put it."""

    sinks: Sequence[Record] = ()
    callbacks: Sequence[Callback] = ()
    folder: Path | None = None
    wants_end: bool = False
    """Whether a callback has asked for the run to end."""
    failure: UserCodeFailed | None = None

    def record(self, line: Line) -> None:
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
        if _is_true(result) and not self.wants_end:
            self.wants_end = True
            logger.warning("The run ends here, because the callback %s returned True.", name)

    def keep(self, file: str, shown: Line) -> None:
        if self.folder is not None:
            append_line(self.folder / file, shown)


def _is_true(result: object) -> bool:
    """Only a boolean counts, be it Python's, NumPy's or torch's. A count of bytes written, for one, does not."""
    if isinstance(result, np.generic | np.ndarray | torch.Tensor):
        result = result.tolist()
    return result is True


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


def as_text(line: Line) -> str:
    return json.dumps(line) + "\n"


def append_line(path: Path, line: Line) -> None:
    with writing(path), path.open("a") as stream:
        stream.write(as_text(line))


def import_trackers(options: RunOptions) -> dict[str, Any]:
    return {name: import_extra(_TRACKER_MODULES[name], name) for name in options.report_to}


@contextmanager
def recording(
    folder: Path, options: RunOptions, run_id: str, settings: Mapping[str, Any], start: int
) -> Iterator[Record]:
    """Trackers continue the run that has this id, from the step after `start`."""
    trackers = import_trackers(options)
    with ExitStack() as stack:
        sinks: list[Record] = []
        if "tensorboard" in trackers:
            writer = trackers["tensorboard"].SummaryWriter(folder / "tensorboard", purge_step=start + 1 if start else 0)
            sinks.append(partial(_to_tensorboard, stack.enter_context(writer)))
        if "wandb" in trackers:
            name = options.run_name or folder.resolve().name
            sinks.append(stack.enter_context(_wandb_run(trackers["wandb"], folder, run_id, name, settings)).log)

        def record(line: Line) -> None:
            append_line(folder / METRICS_FILE, line)
            for sink in sinks:
                sink({name.encode(errors="backslashreplace").decode(): value for name, value in line.items()})

        yield record


def _to_tensorboard(writer: Any, line: Line) -> None:
    step = line.pop("step")
    for name, value in line.items():
        writer.add_scalar(name, value, step)


def _wandb_run(wandb: Any, folder: Path, run_id: str, name: str, settings: Mapping[str, Any]) -> Any:
    try:
        run = wandb.init(id=run_id, resume="allow", name=name, dir=folder, config=dict(settings), allow_val_change=True)
    except wandb.Error as error:
        raise ShardwiseError(
            f"wandb cannot start: {first_line(error)}.\nRun wandb login, or set WANDB_MODE=offline."
        ) from error
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back to a checkpoint's
    return run
