"""Runs the command in another process: forked from a preloaded server, or started afresh and measured."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import patches

COMMAND = [sys.executable, "-m", "shardwise"]
# A child's peak starts at its parent's size, so a small process stands between the tests and the command.
_METER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[2:]);"
    "open(sys.argv[1], 'w').write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)); sys.exit(status)"
)

PRELOADED = multiprocessing.get_context("forkserver")
PRELOADED.set_forkserver_preload(["tests.support.preloaded"])


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str
    peak: int | None = None


def measured(*arguments):
    """In a fresh interpreter, as a user runs it. Use it only where the process's memory matters."""
    with tempfile.NamedTemporaryFile() as meter:
        command = [sys.executable, "-c", _METER, meter.name, *COMMAND, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        return Finished(done.returncode, done.stdout, done.stderr, int(Path(meter.name).read_text()) * 1024)


def in_a_new_process(function, *arguments):
    """For a test that needs a heap, or process-wide settings, that no earlier test has used."""
    with ProcessPoolExecutor(1, PRELOADED) as pool:
        return patches.adopt(*pool.submit(patches.observed, function, *arguments).result())


class Running:
    def __init__(self, process, folder):
        self._process, self._folder = process, folder

    def is_alive(self):
        return self._process.is_alive()

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        self._process.join(120)
        return Finished(self._process.exitcode, *((self._folder / name).read_text() for name in "12"))


@contextmanager
def started(*arguments, prepare=None):
    """The command, in a process that is killed at the end. `prepare` is called there first."""
    with tempfile.TemporaryDirectory() as folder:
        how = list(map(str, arguments)), dict(os.environ), Path(folder), prepare
        process = PRELOADED.Process(target=_command, args=how)
        process.start()
        try:
            yield Running(process, Path(folder))
        finally:
            process.kill()
            process.join()


def finished(*arguments):
    with started(*arguments) as running:
        return running.wait()


def _command(arguments, environment, folder, prepare):
    from shardwise.cli.main import run
    from shardwise.machine.processes import launcher

    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(folder / str(descriptor), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    launcher.Popen = lambda command, env, start_new_session: _ForkedRank(command, env)
    if prepare:
        prepare()
    sys.exit(run(arguments))


class _ForkedRank:
    """Stands in for the `Popen` of a rank that the launcher starts. It is the launcher's own child all the same."""

    def __init__(self, command, environment):
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(command, environment))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    @staticmethod
    def _run(command, environment):
        os.setsid()
        os.environ.update(environment)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # as exec would reset them
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        sys.argv = list(command[command.index("-m") + 1 :])
        sys.modules.pop(sys.argv[0])
        runpy.run_module(sys.argv[0], run_name="__main__")

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)


def failing(group, error):
    """A job for the launcher, in a module that its ranks can import quickly."""
    if group.rank == 1:
        raise error
    group.barrier()
