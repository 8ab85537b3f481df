"""A device of which as little is known as of a Mac's is the default only for a model that it can run."""

import logging
from contextlib import ExitStack
from unittest import TestCase, mock

import pytest
import torch

import shardwise
from shardwise.machine import devices
from shardwise.machine.capabilities import TABLE
from tests.support import formats, oracle
from tests.support.simulated import operations

BACKWARD = "_softmax_backward_data"


def _refusing(lacks, call=operations.Kernel.__call__):
    def refusing(kernel, *args, **kwargs):
        if lacks in (kernel.operation.overloadpacket.__name__, kwargs.get("dtype")):
            raise NotImplementedError("this device lacks that.")
        return call(kernel, *args, **kwargs)

    return refusing


def default_device(folder, lacks, training=None):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(TABLE, sim=TABLE["mps"]))
        stack.enter_context(mock.patch.object(devices, "accelerators", lambda: ["sim:0"]))
        stack.enter_context(mock.patch.object(operations.Kernel, "__call__", _refusing(lacks)))
        logs = stack.enter_context(TestCase().assertLogs("shardwise", logging.WARNING))
        logging.getLogger("shardwise").warning("")
        if training:
            return shardwise.train(model=folder, **training).metrics[0]["loss"], "".join(logs.output)
        lm = shardwise.load(folder)
        lm.generate("a", max_new_tokens=2)
        return lm.plan.first_device, "".join(logs.output)


@pytest.mark.parametrize(("lacks", "expected"), [("silu", "cpu"), (BACKWARD, "sim:0")])
def test_generating_takes_the_device_if_it_has_the_models_operations(simulator, checkpoint, lacks, expected):
    device, notes = simulator(default_device, checkpoint("llama"), lacks)
    assert device == expected
    assert ("The CPU is used" in notes and "this device lacks that" in notes) == (expected == "cpu")


def test_training_needs_the_backward_operations_too(simulator, checkpoint, tmp_path):
    job = oracle.SGD | {"data": oracle.uneven_examples(False), "max_steps": 1}
    loss, notes = simulator(default_device, checkpoint("llama"), BACKWARD, job | {"output_dir": tmp_path / "a"})
    assert "The CPU is used" in notes
    expected = shardwise.train(model=checkpoint("llama"), **job, output_dir=tmp_path / "b")
    assert loss == pytest.approx(expected.metrics[0]["loss"])


def test_float8_weights_need_a_device_with_float8(simulator, tmp_path):
    device, notes = simulator(default_device, formats.published(tmp_path, "fp8-block")[0], torch.float8_e4m3fn)
    assert device == "cpu" and "float8_e4m3fn weights" in notes
