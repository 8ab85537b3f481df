"""A recorded step gives the same bits once its small operations are C calls."""

import gc

import pytest
import torch

from shardwise.kernels import lowering
from shardwise.kernels.activations import norm
from shardwise.kernels.library import KernelCall
from shardwise.kernels.linear import linear
from shardwise.kernels.slot_lookup import store_rows
from tests.kernels.test_step_attention import lookup_of

WEIGHT = torch.randn(48, 48, generator=torch.Generator().manual_seed(0))


def rotated(x):
    heads = x.view(3, 2, 24).transpose(0, 1)
    turned = torch.cat([-heads[..., 5:10], heads[..., :5]], -1)
    return torch.cat([heads[..., :10] * WEIGHT[:3, :10] + turned * WEIGHT[0, :10], heads[..., 10:]], -1)


@pytest.mark.parametrize(
    ("work", "left_to_torch"),
    [
        (rotated, 0),
        (lambda x: (x.T.contiguous() - 0.1).mul_(x[:, 0]).add_(3), 0),
        (lambda x: x[0, 0] * x[1, 1], 0),
        (lambda x: x[:, :1] - x[:1], 0),
        (lambda x: torch.cat([x, torch.empty(0), x[:1] * 1e-3]), 0),
        (lambda x: norm(linear(x, WEIGHT, WEIGHT[1]) + x, WEIGHT[0], None, 0.25, centred=True), 0),
        (lambda x: (x * 2).sin() + x, 1),
        (lambda x: x.add(x, alpha=0.3), 1),
        (lambda x: x * torch.arange(48), 1),
        (lambda x: torch.cat([x, x.bfloat16()]), 2),
        (lambda x: x.view(-1, 1) * WEIGHT.view(-1), 1),
    ],
)
def test_a_lowered_replay_gives_the_bits_of_an_eager_run(variant, work, left_to_torch):
    fixed = torch.randn(3, 48)
    result, replay = lowering.record(work, fixed)
    gc.collect()
    fixed.normal_()
    replay()
    assert torch.equal(result, work(fixed))
    if variant != "off":
        (steps,) = replay.args
        assert sum(not isinstance(step, KernelCall) for step in steps) == left_to_torch
        assert left_to_torch or len(steps) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_new_rows_go_to_their_slots_in_each_replay(variant, dtype):
    stored, new = torch.zeros(9, 3, 11, dtype=dtype), torch.randn(3, 3, 13).to(dtype)
    lookup, expected = lookup_of([[2, 8], [6], [4]], 9), stored.clone()
    if variant == "off":  # The caller is told to write them itself.
        assert not store_rows(stored, *new[..., 1:12].split([7, 4], 2), lookup) and not stored.any()
        return

    def work(fixed):
        store_rows(stored, *fixed.transpose(0, 1)[..., 1:12].split([7, 4], 2), lookup)
        return fixed

    _, replay = lowering.record(work, new)
    for _ in range(2):
        expected[lookup.written] = new.transpose(0, 1)[..., 1:12]
        assert torch.equal(stored, expected)
        new.normal_()
        lookup.written.sub_(1)
        replay()


@pytest.mark.parametrize(("rows", "capacity", "size"), [(2, 5, 7), (1, 6, 7), (1, 5, 8)])
def test_rows_that_would_fall_outside_the_cache_are_refused(variant, rows, capacity, size):
    if variant == "off":
        pytest.skip("torch checks its own indices")
    new = torch.ones(rows, 3, size)
    with pytest.raises(ValueError, match=r"outside the stored keys|does not suit a cache"):
        store_rows(torch.zeros(5, 3, 14), new, new, lookup_of([[capacity - 1]], capacity))
