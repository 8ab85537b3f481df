"""Under the `steps_only` mark, `train` does not read back what it saves, wait for the disk or write its report.

Those take a third of a tiny run. The mark is for tests that compare the losses and the saved weights themselves.
"""

import functools
import os
from pathlib import Path

from tests.support.remembering import FOLDER


def _switch():
    """It is a file, so that this worker's ranks and simulator see it too."""
    return Path(os.environ[FOLDER], f"steps-only-{os.environ.get('PYTEST_XDIST_WORKER')}")


def turn(on):
    if on:
        _switch().touch()
    else:
        _switch().unlink(missing_ok=True)


def _skippable(method):
    @functools.wraps(method)
    def call(*arguments):
        return None if _switch().exists() else method(*arguments)

    return call


def install():
    from shardwise.api.read_back import ReadBack
    from shardwise.api.reporting.report import Report

    ReadBack.fault, Report.write = _skippable(ReadBack.fault), _skippable(Report.write)
    os.fsync = _skippable(os.fsync)
