"""Recomputation on devices whose random generators are not the CPU's."""

import pytest
import torch

import shardwise
from shardwise.runtime.layers.backward import recomputed
from tests.support import models, oracle

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


def masks_in_forward_and_backward(by_keyword):
    def dropped(hidden_states):
        return torch.nn.functional.dropout(hidden_states, 0.5)

    ones = torch.ones(64, device="sim:1", requires_grad=True)
    output = recomputed(dropped, hidden_states=ones) if by_keyword else recomputed(dropped, ones)
    dropped(ones)  # a later layer's, whose numbers must not be drawn again
    before = torch.get_device_module("sim").get_rng_state("sim:1")
    output.sum().backward()
    undisturbed = torch.equal(before, torch.get_device_module("sim").get_rng_state("sim:1"))
    return output.detach().cpu().tolist(), ones.grad.cpu().tolist(), undisturbed


@pytest.mark.parametrize("by_keyword", [False, True])
def test_backward_draws_the_masks_that_forward_drew(simulator, by_keyword):
    forward, backward, undisturbed = simulator(masks_in_forward_and_backward, by_keyword)
    assert forward == backward and set(forward) == {0, 2} and undisturbed


def trained(job):
    return shardwise.train(**job).metrics[0]["grad_norm"]


@pytest.mark.parametrize("family", ["gpt2", pytest.param("jamba", marks=pytest.mark.slow)])
def test_checkpointing_on_an_accelerator_keeps_the_gradient_under_dropout(simulator, checkpoint, tmp_path, family):
    job = oracle.SGD | {"model": checkpoint(family), "data": oracle.uneven_examples(False, (9,)), "max_steps": 1}
    job |= {"device": "sim:0", "dtype": "float32", "dropout": 0.3}
    job |= {"lora_rank": 2, "lora_dropout": 0.3} if family in models.HYBRIDS else {}
    kept, again = (
        simulator(trained, job | {"gradient_checkpointing": switch, "output_dir": tmp_path / switch})
        for switch in ("off", "on")
    )
    assert again == pytest.approx(kept, rel=1e-5)
