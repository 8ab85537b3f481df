"""`make gpu-check` runs from end to end without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest


def check(out, *words):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--out", out, *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_every_row_is_measured_and_profiled(tmp_path):
    status, output = check(tmp_path, "--seconds", "900", "--row-seconds", "300")
    assert status == 0, output
    assert len((tmp_path / "table.md").read_text().splitlines()) == 4 + 1 + len(list(tmp_path.glob("*.txt"))) == 22


@pytest.mark.slow
def test_a_row_that_runs_long_is_reported_and_the_rest_go_on(tmp_path):
    status, output = check(tmp_path, "greedy", "lora", "--row-seconds", "0.01")
    assert (status, output.count("FAILED: stopped after")) == (1, 2)
