"""Accelerators that lack what a GPU has."""

from unittest import mock

import pytest
import torch

import shardwise
from shardwise.machine.capabilities import TABLE, is_out_of_memory
from tests import test_matrix
from tests.support import models, oracle
from tests.support.simulated import memory, streams


def without_any_capability(task, folder, scratch):
    with mock.patch.dict(TABLE), streams.counting() as counts:
        del TABLE["sim"]
        test_matrix.assert_cell_matches(task, folder, "mixed", scratch, "sim:0", "sim:1")
    return counts


@pytest.mark.parametrize("task", [test_matrix.generating, test_matrix.training])
def test_an_unknown_accelerator_gives_the_same_answers(simulator, checkpoint, task, tmp_path):
    counts = simulator(without_any_capability, task, checkpoint("llama"), tmp_path)
    assert counts.bytes_to_device > counts.staged_bytes == counts.captures == 0


def full_like_mps(folder):
    error = mock.Mock(side_effect=lambda _: RuntimeError("MPS backend out of memory (MPS allocated: 1 GB)"))
    with mock.patch.object(memory, "OutOfMemoryError", error), memory.limited({"sim:0": 240_000}):
        lm = shardwise.load(folder, max_memory={"sim:0": "1GiB"})
        oracle.assert_scores_alike(lm, models.reference(folder))
    return error.called, lm.plan.strategy


def test_a_device_with_an_error_of_its_own_is_planned_again_when_it_is_full(simulator, checkpoint):
    assert simulator(full_like_mps, checkpoint("gpt2")) == (True, "streamed")
    assert is_out_of_memory(torch.OutOfMemoryError()) and not is_out_of_memory(RuntimeError("shapes differ"))
