import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.kernels import step_attention as module
from shardwise.kernels.int8_cache import quantised, restored, width_of
from shardwise.kernels.slot_lookup import SlotLookup, lookup_table, tiles_for
from shardwise.kernels.step_attention import StepAttention
from tests.support import patches


def lookup_of(histories, capacity, spare_rows=0, window=999):
    rows, tiles = len(histories) + spare_rows, sum(tiles_for(len(each)) for each in histories) + 2 * spare_rows
    table = lookup_table([np.array(each) for each in histories], window, rows, tiles)
    return SlotLookup(torch.from_numpy(table), rows, max(map(len, histories)), capacity)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=6),
    key_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7, 40]),
    size=st.sampled_from([1, 7, 16, 24, 64, 83]),
    value_size=st.sampled_from([None, None, 6, 136]),
    bias_heads=st.sampled_from([None, "one", "all"]),
    spread=st.sampled_from([1, 40]),
    spare_rows=st.sampled_from([0, 2]),
    softcap=st.sampled_from([None, None, 2.0]),
    has_sinks=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int8]),
)
def test_equals_attention_over_each_rows_own_copy(
    variant, lengths, key_heads, group, size, value_size, bias_heads, spread, spare_rows, softcap, has_sinks, dtype
):
    torch.manual_seed(0)
    rows, heads, value_size = len(lengths) + spare_rows, key_heads * group, value_size or size
    query = torch.randn(rows, size, heads).mT * spread if rows % 2 else torch.randn(rows, heads, 3 * size)[..., :size]
    stored, shared = torch.randn(162, key_heads, size + value_size), 2 + torch.randperm(160)
    stored, dtype = (quantised(stored), torch.float32) if dtype == torch.int8 else (stored.to(dtype), dtype)
    histories = [(shared if at % 3 < 2 else 2 + torch.randperm(160))[:length] for at, length in enumerate(lengths)]
    lookup, sinks = lookup_of([each.tolist() for each in histories], 162, spare_rows), 3 * torch.randn(heads)
    by_distance = torch.randn(heads if bias_heads == "all" else 1, 150) * bool(bias_heads)
    by_distance[:, 70:] = -torch.inf if bias_heads else 0
    bias = by_distance[:, torch.sub(*lookup.positions)].transpose(0, 1) if bias_heads else None
    with pytest.MonkeyPatch.context() as patch, patches.optional():  # Only torch gathers tiles.
        patch.setattr(module, "GATHERED_TILES", 3)
        found = StepAttention(lookup, bias)(query, stored, value_size, 0.3, softcap, sinks if has_sinks else None)
    for row, slots in enumerate(histories):
        keys, values = restored(stored[slots], dtype).repeat_interleave(group, 1).double().split([size, value_size], 2)
        scores = torch.einsum("hd,lhd->hl", query[row].double(), keys) * 0.3
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + by_distance[:, : len(slots)].flip(1)
        weights = (torch.cat([scores, sinks[:, None]], 1) if has_sinks else scores).softmax(-1)[:, : len(slots)]
        expected, tolerance = torch.einsum("hl,lhd->hd", weights, values), max(2e-4, 3 * torch.finfo(dtype).eps)
        torch.testing.assert_close(found[row].double(), expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 18, 36, 128, 576])
def test_8_bits_round_each_number_by_at_most_half_a_step_of_its_group(width):
    rows = torch.randn(9, 2, width, generator=torch.Generator().manual_seed(0))
    rows[..., 0], rows[0] = 1000 * rows[..., 0], 0
    found = restored(stored := quantised(rows), torch.float32)
    assert width_of(stored) == width
    for own, exact in zip(found.split(16, 2), rows.split(16, 2), strict=True):
        assert ((own - exact).abs() <= 0.505 / 127 * exact.abs().amax(2, keepdim=True)).all()


@pytest.mark.parametrize("stored_as", [torch.clone, quantised])
def test_nan_is_not_swallowed_and_stays_in_its_row(variant, stored_as):
    stored = torch.ones(6, 1, 16)
    stored[3, 0, 3] = stored[3, 0, 12] = torch.nan
    stored = stored_as(stored)
    found = StepAttention(lookup_of([[2, 3, 4], [2, 5]], 6), None)(torch.ones(2, 1, 8), stored, 8, 1.0, None, None)
    assert found[0].isnan().all() and (found[1] == restored(stored, torch.float32)[2, 0, 0]).all()


def test_a_slot_outside_the_pool_is_refused(variant):
    with pytest.raises(ValueError, match="outside"):
        StepAttention(lookup_of([[4]], 5), None)(torch.ones(1, 1, 8), torch.ones(4, 1, 16), 8, 1.0, None, None)
