"""The C kernel for many queries gives what attention in float64 does."""

import random

import pytest
import torch

from shardwise.kernels.fused_attention import c_attention


@pytest.fixture(autouse=True)
def without_gradients(variant):
    if variant in ("off", "baseline"):
        pytest.skip("torch's kernel is used")
    with torch.no_grad():
        yield


def exact(query, key, value, bias, causal, scale):
    key, value = (each.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query.double() @ key.mT * scale + (0 if bias is None else bias)
    if causal:
        scores += torch.full(scores.shape[2:], -torch.inf).triu(1)
    return (scores.softmax(3) @ value).float(), scores.logsumexp(3).float()


@pytest.mark.parametrize("seed", range(30))
def test_odd_shapes_strides_and_masks(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, key_heads, group, queries = draw.randint(1, 2), draw.randint(1, 2), draw.randint(1, 3), draw.randint(12, 150)
    causal, (size, value_size) = seed % 2 == 0, draw.choices([1, 5, 16, 63, 128, 264], k=2)
    keys = queries if causal else draw.randint(1, 150)
    query = torch.randn(rows, queries, key_heads * group, size).transpose(1, 2) * draw.choice([1, 8])
    key, value = torch.randn(rows, keys, key_heads, size + value_size).transpose(1, 2).split([size, value_size], 3)
    hidden = torch.rand(rows, 1, queries, keys) < 0.5
    hidden[..., :60], hidden[..., -1] = True, False  # A whole stretch of the keys may be hidden.
    masks = [torch.where(hidden, lowest, 0) for lowest in (-torch.inf, torch.finfo(torch.float32).min)]
    bias = draw.choice([None, torch.randn(key_heads * group, keys, queries).mT, *([] if causal else masks)])
    given = query, key, value, bias, causal, size**-0.5
    torch.testing.assert_close(c_attention(*given), exact(*given), atol=5e-5, rtol=1e-5)


def test_a_nan_reaches_only_its_own_query():
    query, key, value = torch.randn(3, 1, 2, 40, 8)
    query[0, 1, 7, 3] = torch.nan
    out, _ = c_attention(query, key, value, None, True, 1.0)
    assert out.isnan().any(3).nonzero().tolist() == [[0, 1, 7]]


def test_what_it_cannot_read_is_left_to_torch():
    plain, wide = torch.ones(1, 2, 20, 8), torch.ones(1, 2, 20, 265)
    others = [(wide,) * 3, (plain.half(),) * 3, (plain, plain[..., :4], plain), (plain, plain[:, :, :9], plain)]
    others += [(plain, plain.mT.contiguous().mT, plain), (plain.expand(2, -1, -1, -1), plain, plain)]
    assert [c_attention(*each, None, False, 1.0) for each in others] == [None] * 6
    with torch.enable_grad():
        assert c_attention(plain, plain, plain, None, False, 1.0) is None
