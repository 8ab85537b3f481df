"""Rules for the source tree that import-linter cannot state."""

import re
from pathlib import Path

from tests import planted_faults

ROOT = Path(__file__).parents[1]


def test_only_the_table_of_capabilities_names_cuda():
    cuda = re.compile(r'is_cuda|"cuda(?!", "npu")|torch\.cuda')  # one list names the methods that Accelerate wraps
    naming = [path.name for path in ROOT.glob("src/**/*.py") if cuda.search(path.read_text())]
    assert naming == ["capabilities.py"]


def test_only_the_patching_module_sets_state_from_outside():
    namespace = r"(vars\([^()]*\)|\.__dict__)"
    writes = re.compile(
        rf"\b(setattr|delattr)\b|__setattr__\((?!self,)"  # a frozen dataclass may set its own fields
        rf"|{namespace}(\[.*\] *[|+]?= | *\|= |\.(update|pop|setdefault|clear)\()|\bdel .*{namespace}"
    )
    writing = [path.name for path in ROOT.glob("src/**/*.py") if writes.search(path.read_text())]
    assert writing == ["patching.py"]


def test_each_planted_fault_still_has_its_place():
    assert all(map(planted_faults.planted, planted_faults.FAULTS))
