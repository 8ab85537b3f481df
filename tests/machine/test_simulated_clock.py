"""The clock of the simulated devices follows CUDA's rules of order."""

import pytest
import torch

from tests.support.simulated import streams
from tests.support.simulated.clock import Speeds, timing

SIDE = 16
SPEEDS = [Speeds(arithmetic=2 * SIDE**3, memory=1e15, link=1e15)] * 4
"""A product of two squares takes a second."""


def seconds_with(between):
    """Times two seconds of work on sim:1 and then one on sim:0, with something between their launches."""
    first, second = (torch.ones(SIDE, SIDE, device=f"sim:{index}") for index in range(2))
    actions = {
        "nothing": lambda: None,
        "a read": lambda: second.sum().item(),
        "a pageable copy": lambda: torch.ones(1).to("sim:1", non_blocking=True),
        "a pinned copy": lambda: streams.allocate_pinned(4).to("sim:1", non_blocking=True),
        "a copy from the busy device": lambda: second.to("sim:0"),
        "a copy to the busy device": lambda: first.to("sim:1"),
    }
    with timing(SPEEDS, launch=0) as timed:
        second @ second @ second
        actions[between]()
        first @ first
    return timed.seconds, timed.busy["sim:0"]


@pytest.mark.parametrize(
    ("between", "seconds"),
    [
        ("nothing", 2),
        ("a pinned copy", 2),
        ("a read", 3),
        ("a pageable copy", 3),
        ("a copy from the busy device", 3),
        ("a copy to the busy device", 3),
    ],
)
def test_devices_work_side_by_side_unless_something_waits(simulator, between, seconds):
    assert simulator(seconds_with, between) == pytest.approx((seconds, 1 / seconds), rel=1e-3)
