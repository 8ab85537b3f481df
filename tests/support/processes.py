"""Runs the command as a user does, and measures it from outside."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "shardwise"]
# A child's peak starts at its parent's size, so a small process stands between the tests and the command.
_METER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[2:]);"
    "open(sys.argv[1], 'w').write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)); sys.exit(status)"
)


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str
    peak: int


def measured(*arguments):
    with tempfile.NamedTemporaryFile() as meter:
        command = [sys.executable, "-c", _METER, meter.name, *COMMAND, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        return Finished(done.returncode, done.stdout, done.stderr, int(Path(meter.name).read_text()) * 1024)


def failing(group, error):
    """A job for the launcher, in a module that its ranks can import quickly."""
    if group.rank == 1:
        raise error
    group.wait()
