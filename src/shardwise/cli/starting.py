"""Imports a parsed command's module, and runs it on one process or several."""

from dataclasses import dataclass
from typing import Any

from cyclopts import Parameter

from shardwise.errors import ShardwiseError
from shardwise.machine.cards import cards_in
from shardwise.machine.importing import importing
from shardwise.options.model import ModelOptions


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


@dataclass(frozen=True)
class Command:
    """Holds the arguments that every command which runs a model has."""

    model: str
    loading: ModelOptions
    reporting: Reporting

    @property
    def hardware(self) -> str | None:
        return self.reporting.hardware if isinstance(self.reporting, HardwareReporting) else None


def start(function: str, command: Command, *arguments: object, processes: int = 1, **settings: Any) -> None:
    """Calls `module:name` of this package on each process, with the group, the command and the arguments."""
    with importing():
        from shardwise.machine.processes import launcher
        from shardwise.machine.processes.worker import Entrypoint

    job = Entrypoint(f"shardwise.cli.{function}", (command, *arguments), **settings)
    launcher.run(job, processes, dry_run=command.reporting.dry_run)
