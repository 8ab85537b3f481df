"""One rank of a job: it joins the group, runs the job, keeps its own log, and reports a failure if it is the first."""

import atexit
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import distributed
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from shardwise.errors import ReportedError, ShardwiseError
from shardwise.machine.atomic import writing
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST, accelerators
from shardwise.machine.group import Group
from shardwise.machine.importing import importing
from shardwise.machine.process import process_settings, set_environment
from shardwise.options.launch import RankInfo, launched_rank
from shardwise.terminal import ReaderLeft, guarded_streams, showing_notes

JOB_FILE, OUTCOME_FILE, FAILURE_FILE = "job", "outcome", "failure"
# Ranks wait for one that tokenizes, loads or saves only through `Group`, on the host, and for as long as it takes.
# They enter the trainers' collectives together, so a long wait in one of those is a hang.
_GROUP_TIMEOUT, _COLLECTIVE_TIMEOUT = timedelta(days=30), timedelta(minutes=30)
_JOINING_TIMEOUT = timedelta(minutes=30)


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


@process_settings()
def under_other_launcher(job: Entrypoint, info: RankInfo) -> Any:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _end_with(os.getppid())
    _set_master_address()
    if distributed.is_initialized():  # by the caller, or by an earlier job of this process
        return job.run(_group(info, 0))
    shared, _, _ = next(rendezvous("env://", info.rank, info.size, timeout=_JOINING_TIMEOUT))
    # No earlier attempt at this job has used this part of the launcher's store.
    store = PrefixStore(f"shardwise/{agreed_prefix(PrefixStore('shardwise', shared), info)}", shared)
    try:
        return _take_part(job, info, store, 0)
    except (Exception, KeyboardInterrupt) as error:
        if _is_first_failure(store):
            raise job.failure(error, info.rank) from error
        time.sleep(1)  # or the launcher may end the first before it has spoken
        raise (ShardwiseError if isinstance(error, ShardwiseError) else ReportedError)() from None


def _set_master_address() -> None:
    """torchrun sets these variables itself. Under srun, they follow from the job."""
    try:
        if "MASTER_PORT" not in os.environ:
            set_environment({"MASTER_PORT": str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000)})
        if "MASTER_ADDR" not in os.environ:
            listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
            set_environment({"MASTER_ADDR": subprocess.check_output(listing, text=True).split()[0]})
    except (KeyError, OSError, subprocess.CalledProcessError) as error:
        raise ShardwiseError(
            "The processes do not know where to meet. Set MASTER_ADDR and MASTER_PORT to the first node's."
        ) from error


def agreed_prefix(store: Store, info: RankInfo) -> str:
    """Returns the first rank's random token, on every rank.

    torchrun's store outlives a restart, and each node counts restarts differently. So any key may be stale, and a rank
    believes only an answer that is addressed to its own token. The first rank answers until all have confirmed.
    """
    token, deadline = uuid4().hex, time.monotonic() + _JOINING_TIMEOUT.total_seconds()
    if info.rank:
        store.set(f"asks/{info.rank}", token)
        prefix = store.get(f"answer/{token}").decode()
        store.set(f"{prefix}/confirmed/{token}", "")
        return prefix
    while time.monotonic() < deadline:
        others = [each.decode() for each in store.multi_get([f"asks/{rank}" for rank in range(1, info.size)])]
        store.multi_set([f"answer/{other}" for other in others], [token] * len(others))  # type: ignore[attr-defined]
        if store.check([f"{token}/confirmed/{other}" for other in others]):
            return token
        time.sleep(0.05)
    raise ShardwiseError("Some processes did not join the job within 30 minutes. Check that every node is running.")


def _under_our_launcher(folder: Path, launcher: int, launcher_bytes: int) -> None:
    _end_with(launcher)
    info, store = launched_rank() or RankInfo(0, 1, 0, ""), FileStore(str(folder / "store"))
    job: Entrypoint = pickle.loads((folder / JOB_FILE).read_bytes())
    try:
        outcome = _take_part(job, info, store, launcher_bytes)
        if info.rank == 0:
            (folder / OUTCOME_FILE).write_bytes(pickle.dumps(outcome))
    except (Exception, KeyboardInterrupt) as error:
        if _is_first_failure(store):
            (folder / FAILURE_FILE).write_bytes(pickle.dumps(job.failure(error, info.rank)))
        else:
            time.sleep(10)  # the launcher ends this rank once the first has reported
        os._exit(1)
    os._exit(0)  # the trainers' own clean-up can wait for ranks that have gone


def _is_first_failure(store: Store) -> bool:
    with suppress(distributed.DistError):  # the store went with the rank that failed first
        return store.add("failures", 1) == 1
    return False


def _end_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _take_part(job: Entrypoint, info: RankInfo, store: Store, launcher_bytes: int) -> Any:
    with _own_log(job, info.rank):
        distributed.init_process_group(
            _backend(), store=store, rank=info.rank, world_size=info.size, timeout=_COLLECTIVE_TIMEOUT
        )
        group = _group(info, launcher_bytes)
        outcome = job.run(group)
        group.barrier()
        return outcome


def _backend() -> str:
    kind = next(iter(accelerators()), HOST).partition(":")[0]
    collectives = capabilities(kind).collectives
    return f"cpu:gloo,{kind}:{collectives}" if collectives else "gloo"


@cache
def _host_group(_world: object) -> Any:
    """Makes one group for all the jobs of a process, as each group has threads and sockets of its own."""
    handle = distributed.new_group(backend="gloo", timeout=_GROUP_TIMEOUT)
    atexit.register(_end_host_group, weakref.ref(handle))
    return handle


def _end_host_group(handle: Callable[[], Any]) -> None:
    """Joins its threads. One that frees a tensor while Python shuts down would abort a job that has succeeded."""
    with suppress(ValueError):  # the caller may have destroyed every group already
        if handle() is not None:
            distributed.destroy_process_group(handle())
    _host_group.cache_clear()


def _group(info: RankInfo, launcher_bytes: int) -> Group:
    handle = _host_group(distributed.group.WORLD)
    neighbours = Group(info.rank, info.size, handle).all_gather(info.node).count(info.node)
    return Group(info.rank, info.size, handle, info.local_rank, neighbours, launcher_bytes)


@contextmanager
def _own_log(job: Entrypoint, rank: int) -> Iterator[None]:
    """Everything that libraries print goes to the log. Only the first rank's own words reach the user too."""
    path = job.log_of(rank) or Path(os.devnull)
    logger = logging.getLogger("shardwise")
    with ExitStack() as stack:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context(path.open("a", buffering=1, encoding="utf-8"))
        redirects: dict[int, Callable[[Any], Any]] = {1: redirect_stdout, 2: redirect_stderr}
        for descriptor, redirect in redirects.items():
            users = stack.enter_context(os.fdopen(os.dup(descriptor), "w", buffering=1))
            stack.callback(os.dup2, users.fileno(), descriptor)
            os.dup2(log.fileno(), descriptor)
            stack.enter_context(redirect(users if rank == 0 else log))
        stack.enter_context(guarded_streams())
        stack.callback(logger.handlers.extend, list(logger.handlers))
        logger.handlers.clear()
        kept, shown = logging.StreamHandler(log), logging.StreamHandler(sys.stderr)
        kept.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        shown.setLevel(job.log_level)
        stack.enter_context(showing_notes(min(job.log_level, logging.INFO), *([kept] if rank else [kept, shown])))
        kept.handle(logging.makeLogRecord({"msg": f"Rank {rank} is process {os.getpid()}."}))
        try:
            yield
        except BaseException:
            traceback.print_exc(file=log)
            raise


if __name__ == "__main__":
    _under_our_launcher(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
