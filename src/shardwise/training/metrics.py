"""Where a run's numbers go: `metrics.jsonl`, and any trackers."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.errors import ShardwiseError, first_line, import_extra
from shardwise.files.atomic import writing
from shardwise.options.training import RunOptions

METRICS_FILE = "metrics.jsonl"
_TRACKER_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}

Line = dict[str, Any]
Record = Callable[[Line], None]


def read_metrics(path: Path) -> list[Line]:
    """A line that a kill or a full disk cut short is left out."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines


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
            sinks.append(_tensorboard(stack.enter_context(writer)))
        if "wandb" in trackers:
            name = options.run_name or folder.resolve().name
            sinks.append(stack.enter_context(_wandb_run(trackers["wandb"], folder, run_id, name, settings)).log)

        def record(line: Line) -> None:
            with writing(folder / METRICS_FILE), (folder / METRICS_FILE).open("a") as stream:
                stream.write(json.dumps(line) + "\n")
            for sink in sinks:
                sink({name.encode(errors="backslashreplace").decode(): value for name, value in line.items()})

        yield record


def _tensorboard(writer: Any) -> Record:
    def record(line: Line) -> None:
        step = line.pop("step")
        for name, value in line.items():
            writer.add_scalar(name, value, step)

    return record


def _wandb_run(wandb: Any, folder: Path, run_id: str, name: str, settings: Mapping[str, Any]) -> Any:
    try:
        run = wandb.init(id=run_id, resume="allow", name=name, dir=folder, config=dict(settings), allow_val_change=True)
    except wandb.Error as error:
        raise ShardwiseError(
            f"wandb cannot start: {first_line(error)}.\nRun wandb login, or set WANDB_MODE=offline."
        ) from error
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back to a checkpoint's
    return run
