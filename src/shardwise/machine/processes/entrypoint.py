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
    """As `module:name`, so that the launcher need not import it. Its first argument is the group."""
    arguments: tuple[Any, ...]
    logs: Path | None = None
    needs_group: bool = False
    """Even with one process, as DeepSpeed does."""
    log_level: int = field(default_factory=logging.getLogger("shardwise").getEffectiveLevel)

    def run(self, group: Group) -> Any:
        module, _, name = self.function.partition(":")
        with importing():
            function = getattr(import_module(module), name)
        with process_settings():
            return function(group, *self.arguments)

    def log_of(self, rank: int) -> Path | None:
        return self.logs and self.logs / f"rank-{rank}.log"


@dataclass(frozen=True)
class Failure:
    kind: type[BaseException]
    message: str
    fixes: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: BaseException, rank: int, job: Entrypoint) -> "Failure":
        if isinstance(error, KeyboardInterrupt | ReaderLeft):
            return cls(type(error), str(error))
        if isinstance(error, ShardwiseError):
            return cls(ShardwiseError, f"Rank {rank}: {error}", error.fixes)
        return cls.crash(f"failed with {type(error).__name__}: {error}", rank, job)

    @classmethod
    def crash(cls, what: str, rank: int, job: Entrypoint) -> "Failure":
        log = job.log_of(rank)
        return cls(ReportedError, f"Rank {rank} {what}" + (f"\nIts full log is {log}." if log else ""))

    def error(self) -> BaseException:
        error = self.kind(self.message)
        if isinstance(error, ShardwiseError):
            error.fixes = self.fixes
        return error
