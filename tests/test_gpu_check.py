"""`make gpu-check` runs from end to end without a GPU."""

import multiprocessing
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.processes import PRELOADED


def check(out, *words):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--out", out, *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def check_in_forks(*words):
    """The program's own fork server would import torch again, so its rows are forked from this process."""
    from benchmarks.gpu.__main__ import main

    fork = multiprocessing.get_context("fork")
    fork.set_forkserver_preload = lambda _: None
    sys.argv[1:] = ["--tiny", *map(str, words)]
    with mock.patch.object(multiprocessing, "get_context", lambda _: fork):
        sys.exit(main())


def test_a_row_of_each_kind_is_measured_and_profiled(tmp_path):
    rows = ["experts-on-host", "greedy", "lora", "scoring", "full-offloaded"]
    process = PRELOADED.Process(target=check_in_forks, args=["--out", tmp_path, *rows])
    process.start()
    process.join()
    table = (tmp_path / "table.md").read_text()
    assert process.exitcode == 0, table
    assert [line.split()[1] for line in table.splitlines()[4:]] == rows
    assert {path.stem for path in tmp_path.glob("*.txt")} == set(rows)


@pytest.mark.slow
def test_every_row_is_measured_and_profiled(tmp_path):
    status, output = check(tmp_path, "--seconds", "900", "--row-seconds", "300")
    assert status == 0, output
    assert len((tmp_path / "table.md").read_text().splitlines()) == 4 + 1 + len(list(tmp_path.glob("*.txt"))) == 29


@pytest.mark.slow
def test_a_row_that_runs_long_is_reported_and_the_rest_go_on(tmp_path):
    status, output = check(tmp_path, "greedy", "lora", "--row-seconds", "0.01")
    assert (status, output.count("FAILED: stopped after")) == (1, 2)
