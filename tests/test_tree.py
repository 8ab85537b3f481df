"""Rules for the source tree that import-linter cannot state."""

import re
from pathlib import Path

from tests import planted_faults

ROOT = Path(__file__).parents[1]


def test_only_the_table_of_capabilities_names_cuda():
    cuda = re.compile(r'is_cuda|"cuda(?!", "npu")|torch\.cuda')  # one list names the methods that Accelerate wraps
    naming = [path.name for path in ROOT.glob("src/**/*.py") if cuda.search(path.read_text())]
    assert naming == ["capabilities.py"]


def test_each_planted_fault_still_has_its_place():
    assert all(map(planted_faults.planted, planted_faults.FAULTS))
