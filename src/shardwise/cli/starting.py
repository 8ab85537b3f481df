"""From a parsed command to its work, which is imported only now and may run on several processes."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter


@Parameter(negative=())
@dataclass(frozen=True, kw_only=True)
class Reporting:
    dry_run: bool = False
    """Print the plan for this job and stop."""
    json: bool = False
    """Print results as JSON."""
    debug: bool = False
    """Show tracebacks and the libraries' warnings."""


@contextmanager
def importing() -> Iterator[None]:
    """torch and transformers make millions of lasting objects. Searching them for garbage takes seconds."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start(
    function: str,
    arguments: tuple[object, ...],
    processes: int,
    reporting: Reporting,
    logs: Path | None = None,
    needs_group: bool = False,
) -> None:
    with importing():
        from shardwise.processes import launcher
        from shardwise.processes.job import Job

    job = Job(f"shardwise.cli.{function}", (*arguments, reporting), None if reporting.dry_run else logs, needs_group)
    launcher.run(job, processes, rehearse=reporting.dry_run)
