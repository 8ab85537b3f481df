import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from shardwise.kernels.slot_lookup import ABSENT
from shardwise.kernels.step_attention import StepAttention
from shardwise.runtime.layers.slot_table import SlotTable


def step_attention(query, keys, values, pools, slots, bias, scale, softcap=None, sinks=None):
    step = StepAttention(SlotTable(pools.numpy(), slots.numpy()).lookup, bias)
    return step(query, keys, values, scale, softcap, sinks)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 6),
    key_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    size=st.sampled_from([1, 7, 16, 24, 64, 83]),
    length=st.integers(1, 150),
    bias_shape=st.sampled_from([None, "rows", "heads", "both"]),
    spread=st.sampled_from([1, 40]),
    padding=st.sampled_from([(0, 0), (70, 0), (3, 5)]),
    softcap=st.sampled_from([None, None, 2.0]),
    has_sinks=st.booleans(),
)
def test_equals_attention_over_each_rows_own_copy(
    variant, rows, key_heads, group, size, length, bias_shape, spread, padding, softcap, has_sinks
):
    torch.manual_seed(0)
    heads = key_heads * group
    query = torch.randn(rows, size, heads).mT * spread if rows % 2 else torch.randn(rows, heads, 3 * size)[..., :size]
    keys, values = torch.randn(2, 3, key_heads, length + 9, size)
    pools = torch.randint(3, (rows,))
    slots = torch.stack([torch.randperm(length + 9)[:length] for _ in range(rows)])
    bias = None
    if bias_shape:
        bias = torch.randn(1 if bias_shape == "heads" else rows, 1 if bias_shape == "rows" else heads, length)
        bias[..., : length // 2] = -torch.inf

    own_keys, own_values = (
        each[pools[:, None], :, slots].transpose(1, 2).repeat_interleave(group, 1).double() for each in (keys, values)
    )
    scores = torch.einsum("rhd,rhld->rhl", query.double(), own_keys) * 0.3
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + (0 if bias is None else bias)
    sinks = 3 * torch.randn(heads) if has_sinks else None
    if has_sinks:
        scores = torch.cat([scores, sinks[:, None].expand(rows, -1, -1)], -1)
    expected = torch.einsum("rhl,rhld->rhd", scores.softmax(-1)[..., :length], own_values).float()
    slots, bias = functional.pad(slots, padding, value=ABSENT), bias if bias is None else functional.pad(bias, padding)
    found = step_attention(query, keys, values, pools, slots, bias, 0.3, softcap, sinks)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_nan_is_not_swallowed(variant):
    keys = torch.ones(1, 1, 4, 8)
    keys[0, 0, 2, 3] = torch.nan
    where = torch.tensor([0]), torch.arange(4)[None]
    assert step_attention(torch.ones(1, 1, 8), keys, torch.ones_like(keys), *where, None, 1.0).isnan().all()


def test_a_slot_outside_the_pool_is_refused(variant):
    keys = torch.ones(1, 1, 4, 8)
    with pytest.raises(ValueError, match="outside"):
        step_attention(torch.ones(1, 1, 8), keys, keys, torch.tensor([0]), torch.tensor([[4]]), None, 1.0)
