"""A function that every process of a job runs, and how it can end."""

import logging
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from shardwise.errors import ReportedError, ShardwiseError
from shardwise.machine.group import Group
from shardwise.machine.importing import importing
from shardwise.machine.process import process_settings
from shardwise.terminal import ReaderLeft


@dataclass(frozen=True)
class Entrypoint:
    function: str
    """It is named as `module:name`, so that the launcher need not import it. Its first argument is the group."""
    arguments: tuple[Any, ...]
    logs: Path | None = None
    needs_group: bool = False
    """The job needs a process group even with one process, as DeepSpeed does."""
    log_level: int = field(default_factory=logging.getLogger("shardwise").getEffectiveLevel)

    def run(self, group: Group) -> Any:
        module, _, name = self.function.partition(":")
        with importing():
            function = getattr(import_module(module), name)
        with process_settings():
            return function(group, *self.arguments)

    def log_of(self, rank: int) -> Path | None:
        return self.logs and self.logs / f"rank-{rank}.log"

    def failure(self, error: BaseException, rank: int) -> BaseException:
        """Returns the error to show the user for one that a rank raised. It can be pickled."""
        if isinstance(error, KeyboardInterrupt | ReaderLeft):
            return type(error)(str(error))
        if not isinstance(error, ShardwiseError):
            return self.crash(f"failed with {type(error).__name__}: {error}", rank)
        shown = ShardwiseError(f"Rank {rank}: {error}")
        shown.fixes = error.fixes
        return shown

    def crash(self, what: str, rank: int) -> ReportedError:
        log = self.log_of(rank)
        return ReportedError(f"Rank {rank} {what}" + (f"\nIts full log is {log}." if log else ""))
