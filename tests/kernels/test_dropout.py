import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.kernels.activations import seeded_dropout
from shardwise.runtime.layers.dropout import dropout


@settings(max_examples=50, derandomize=True, deadline=None)
@given(rows=st.integers(0, 9), columns=st.integers(1, 70), rate=st.floats(0, 0.99), seed=st.integers(0, 2**32 - 1))
def test_equals_its_twin(variant, rows, columns, rate, seed):
    x = torch.randn(columns, rows, generator=torch.Generator().manual_seed(0)).T
    x[:1, 0], x[1:2, 0] = torch.nan, torch.inf
    in_torch = seeded_dropout(x.double(), rate, seed).float()  # the kernel takes only float32
    torch.testing.assert_close(seeded_dropout(x, rate, seed), in_torch, equal_nan=True)


def test_masks_are_fair_and_independent_and_backward_uses_the_same(variant):
    torch.manual_seed(0)
    x = torch.ones(400_000, requires_grad=True)
    first, second = dropout(x, 0.1), dropout(x, 0.1)
    first.sum().backward()
    assert torch.equal(x.grad, first)
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    for other in (second, first.roll(1), first.roll(768)):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_part_of_a_tensor_gets_its_part_of_the_mask(variant, dtype):
    x = torch.ones(300, dtype=dtype)
    assert torch.equal(seeded_dropout(x[:77], 0.3, 2**32 - 5, first=123), seeded_dropout(x, 0.3, 2**32 - 5)[123:200])
