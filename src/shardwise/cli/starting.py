"""From a parsed command to its work, which is imported only now and may run on several processes."""

from dataclasses import dataclass
from pathlib import Path

from cyclopts import Parameter

from shardwise.errors import ShardwiseError
from shardwise.machine.cards import cards_in
from shardwise.machine.importing import importing


@Parameter(negative=())
@dataclass(frozen=True, kw_only=True)
class Reporting:
    dry_run: bool = False
    """Print the plan for this job and stop."""
    json: bool = False
    """Print results as JSON."""
    debug: bool = False
    """Show tracebacks and the libraries' warnings."""


@Parameter(negative=())
@dataclass(frozen=True, kw_only=True)
class HardwareReporting(Reporting):
    hardware: str | None = None
    """With --dry-run, plan for other accelerators: 8xH100, 2xRTX4090 or 8x40GiB. --max-memory describes their host."""

    def __post_init__(self) -> None:
        if self.hardware is not None and not self.dry_run:
            raise ShardwiseError("--hardware describes another machine, where this job cannot run. Add --dry-run.")
        cards_in(self.hardware)


def start(
    function: str,
    arguments: tuple[object, ...],
    processes: int,
    reporting: Reporting,
    logs: Path | None = None,
    needs_group: bool = False,
) -> None:
    with importing():
        from shardwise.machine.processes import launcher
        from shardwise.machine.processes.entrypoint import Entrypoint

    job = Entrypoint(
        f"shardwise.cli.{function}", (*arguments, reporting), None if reporting.dry_run else logs, needs_group
    )
    launcher.run(job, processes, dry_run=reporting.dry_run)
