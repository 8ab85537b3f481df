"""Holes in malloc's heap go back to the system when they would take a run over its forecast, and only then."""

import ctypes
import platform
from itertools import pairwise

import psutil
import pytest
import torch

import shardwise
from shardwise.sizes import KIB, MIB
from tests.support import models, oracle
from tests.support.processes import in_a_new_process

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]
LENGTH, PIECE = 61, 100 * KIB


def leave_holes(size):
    """Frees memory that lies below a piece still in use, so that malloc alone would keep its pages."""
    pieces = [ctypes.create_string_buffer(b"x" * PIECE) for _ in range(size // PIECE)]
    return pieces[::50]


def shares_given_back(folder, examples, scratch, size):
    """Each block leaves holes in forward and in backward. Gives the share of them that is gone by the next block."""
    process, sizes, pinned = psutil.Process(), [], []

    def visit(*_):
        before = process.memory_info().rss
        pinned.append(leave_holes(size))
        sizes.append((before, process.memory_info().rss))

    def after(module, _, output):
        if "MLP" in type(module).__name__ and output.requires_grad and output.is_cpu and output.shape[-2] >= LENGTH - 1:
            visit()
            output.register_hook(visit)

    torch.nn.modules.module.register_module_forward_hook(after)
    run = shardwise.train(model=folder, data=examples, output_dir=scratch, device="cpu", **oracle.SGD)
    return run, [(first[1] - second[0]) / size for first, second in pairwise(sizes[:4])]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("size", "given_back"), [(4 * MIB, False), (200 * MIB, True)])
def test_holes_are_given_back_at_each_block_only_near_the_forecast(checkpoint, tmp_path, size, given_back):
    folder, examples = checkpoint("llama"), oracle.uneven_examples(False, [LENGTH])
    run, shares = in_a_new_process(shares_given_back, folder, examples, tmp_path, size)
    assert [share > 0.5 for share in shares] == [given_back] * 3
    oracle.assert_run_matches(run, models.reference(folder), examples)
