"""Runs a job in this process, as one rank under another launcher, or on processes started here."""

import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil
from torch.distributed.elastic import multiprocessing as elastic

from shardwise.errors import ShardwiseError, first_line
from shardwise.machine.group import Group
from shardwise.machine.host import usable_threads
from shardwise.machine.processes import worker
from shardwise.machine.processes.entrypoint import Entrypoint
from shardwise.options.launch import launched_rank

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run(job: Entrypoint, processes: int, *, dry_run: bool = False) -> Any:
    """Returns the first rank's result. A `dry_run` acts as that rank without starting any other."""
    if info := launched_rank():
        return worker.under_other_launcher(job, info)
    if processes == 1 and not job.needs_group:
        return job.run(Group())
    if dry_run:
        return job.run(Group(size=processes, local_size=processes, launcher_bytes=_own_memory()))
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        with (folder / worker.JOB_FILE).open("wb") as stream:
            try:
                pickle.dump(job, stream)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ShardwiseError(
                    f"An option cannot be sent to other processes: {first_line(error)}.\n"
                    "Define functions at the top of a module that they can import, or use one process."
                ) from error
        _launch(job, processes, folder)
        return pickle.loads((folder / worker.OUTCOME_FILE).read_bytes())


def _own_memory() -> int:
    return psutil.Process().memory_info().rss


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
    arguments = ("-P", "-m", worker.__name__, str(folder), str(os.getpid()), str(_own_memory()))
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS if in_main_thread}
    with ExitStack() as restore:  # torch's launcher installs signal handlers, and leaves them there
        for number, handler in handlers.items():
            restore.callback(signal.signal, number, handler)
        context: Any = elastic.start_processes(
            name="shardwise",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(processes), arguments),
            envs={rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)},
            logs_specs=elastic.DefaultLogsSpecs(log_dir=os.devnull),
        )
        ranks = {rank: handler.proc for rank, handler in context.subprocess_handlers.items()}
        try:
            statuses, interrupted = _wait(ranks, handlers)
        finally:
            for process in ranks.values():
                process.kill()
                process.wait()
            context.close()
    if any(statuses.values()):
        raise _first_failure(job, folder, statuses, interrupted)


def _wait(
    ranks: Mapping[int, "Popen[bytes]"], handlers: Mapping[signal.Signals, object]
) -> tuple[dict[int, int | None], bool]:
    """Waits until all have ended or one has failed. A signal is passed on, and saving may take as long as it needs."""
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        for process in ranks.values():
            process.terminate()

    for number, handler in handlers.items():
        under_nohup = number == signal.SIGHUP and handler is signal.SIG_IGN
        signal.signal(number, signal.SIG_IGN if under_nohup else pass_on)
    while True:
        statuses = {rank: process.poll() for rank, process in ranks.items()}
        if any(statuses.values()) or None not in statuses.values():
            time.sleep(0.1)  # a rank that was killed can be reaped later than one that noticed its absence
            return {rank: process.poll() for rank, process in ranks.items()}, bool(received)
        time.sleep(0.05)


def _first_failure(
    job: Entrypoint, folder: Path, statuses: Mapping[int, int | None], interrupted: bool
) -> BaseException:
    reported = folder / worker.FAILURE_FILE
    for rank, status in statuses.items():
        if status is not None and status < 0 and not interrupted:
            hint = " The system may have run out of memory." if -status == signal.SIGKILL else ""
            return job.crash(f"was killed by {signal.Signals(-status).name}.{hint}", rank)
    if reported.exists():
        failure: BaseException = pickle.loads(reported.read_bytes())
        return failure
    if interrupted:
        return KeyboardInterrupt()
    rank = next(rank for rank, status in statuses.items() if status)
    return job.crash(f"ended with status {statuses[rank]}.", rank)
