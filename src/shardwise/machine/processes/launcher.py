"""Runs a job in this process, as one rank under another launcher, or on processes started here."""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil

from shardwise.errors import explaining
from shardwise.machine.group import Group
from shardwise.machine.host import resident_memory, usable_threads
from shardwise.machine.processes import worker
from shardwise.machine.processes.worker import Entrypoint
from shardwise.machine.signals import stop_requests
from shardwise.options.launch import launched_rank


def run(job: Entrypoint, processes: int, *, dry_run: bool = False) -> Any:
    """Returns the first rank's result. A `dry_run` acts as that rank without starting any other."""
    if info := launched_rank():
        return worker.under_other_launcher(job, info)
    if processes == 1 and not job.needs_group:
        return job.run(Group())
    if dry_run:
        return job.run(Group(size=processes, local_size=processes, launcher_bytes=resident_memory()))
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        with (folder / worker.JOB_FILE).open("wb") as stream:
            remedy = "Define functions at the top of a module that they can import, or use one process."
            with explaining(
                "An option cannot be sent to other processes", remedy, pickle.PicklingError, AttributeError, TypeError
            ):
                pickle.dump(job, stream)
        _launch(job, processes, folder)
        return pickle.loads((folder / worker.OUTCOME_FILE).read_bytes())


def _launch(job: Entrypoint, processes: int, folder: Path) -> None:
    loopback = next(name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))
    shared = {
        "WORLD_SIZE": str(processes),
        "OMP_NUM_THREADS": str(max(usable_threads() // processes, 1)),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),  # exactly the modules that this process sees
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    command = (sys.executable, "-P", "-m", worker.__name__, str(folder), str(os.getpid()), str(resident_memory()))
    with stop_requests(signal.SIGQUIT) as stop, ExitStack() as cleanup:
        ranks = []
        for rank in map(str, range(processes)):  # each has its own session, so that Ctrl-C reaches only the launcher
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(process := Popen(command, env=environment, start_new_session=True))
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
        statuses = _wait(ranks, stop)
    if any(statuses):
        raise _first_failure(job, folder, statuses, stop.is_set())


def _wait(ranks: Sequence["Popen[bytes]"], stop: threading.Event) -> list[int | None]:
    """Waits until all have ended or one has failed. A stop is passed on, and saving may take as long as it needs."""
    untold = list(ranks)
    while None in (statuses := [process.poll() for process in ranks]) and not any(statuses):
        while stop.is_set() and untold:
            untold.pop().terminate()
        time.sleep(0.05)
    time.sleep(0.1)  # a rank that was killed can be reaped later than one that noticed its absence
    return [process.poll() for process in ranks]


def _first_failure(job: Entrypoint, folder: Path, statuses: Sequence[int | None], interrupted: bool) -> BaseException:
    reported = folder / worker.FAILURE_FILE
    for rank, status in enumerate(statuses):
        if status is not None and status < 0 and not interrupted:
            hint = " The system may have run out of memory." if -status == signal.SIGKILL else ""
            return job.crash(f"was killed by {signal.Signals(-status).name}.{hint}", rank)
    if reported.exists():
        failure: BaseException = pickle.loads(reported.read_bytes())
        return failure
    if interrupted:
        return KeyboardInterrupt()
    rank = next(rank for rank, status in enumerate(statuses) if status)
    return job.crash(f"ended with status {statuses[rank]}.", rank)
