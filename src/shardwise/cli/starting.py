"""From a parsed command to its work, which is imported only now and may run on several processes."""

from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from shardwise.importing import importing


@Parameter(negative=())
@dataclass(frozen=True, kw_only=True)
class Reporting:
    dry_run: bool = False
    """Print the plan for this job and stop."""
    json: bool = False
    """Print results as JSON."""
    debug: bool = False
    """Show tracebacks and the libraries' warnings."""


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
