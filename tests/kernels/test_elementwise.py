import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.kernels.activations import log_sum_exp, norm, tanh_gelu

# The kernels take only float32, so in float64 each function is torch's own.
SPECIAL = st.sampled_from([0.0, -0.0, 1e-40, 30.0, -30.0, 1e4, -1e4, torch.inf, -torch.inf, torch.nan])
SHAPES = {"rows": st.integers(1, 5), "length": st.integers(1, 1500), "special": SPECIAL, "place": st.integers(0, 9999)}


def numbers(rows, length, special, place):
    x = torch.randn(length, rows, generator=torch.Generator().manual_seed(place)).T * 4
    x[0, place % length] = special
    return x


@settings(max_examples=60, derandomize=True, deadline=None)
@given(**SHAPES)
def test_gelu_and_its_gradient_equal_torchs(variant, rows, length, special, place):
    x = numbers(rows, length, special, place)
    for grad in (None, x.cos().nan_to_num()):
        expected = tanh_gelu(x.double(), None if grad is None else grad.double()).float()
        torch.testing.assert_close(tanh_gelu(x, grad), expected, equal_nan=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(**SHAPES)
def test_log_sum_exp_equals_torchs(variant, rows, length, special, place):
    x = numbers(rows, length, special, place)
    found, expected = (each.nan_to_num(-1, -1, -1) for each in (log_sum_exp(x), x.double().logsumexp(1).float()))
    torch.testing.assert_close(found, expected)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(**SHAPES | {"rows": st.integers(1, 40), "length": st.sampled_from([7, 16, 48, 1040])}, centred=st.booleans())
def test_norms_equal_torchs(variant, rows, length, special, place, centred):
    x, (weight, bias) = numbers(rows, length, special, place) + 3, numbers(2, length, 0.0, place + 1)
    bias = bias if place % 2 else None
    expected = norm(x.double(), weight.double(), None if bias is None else bias.double(), 0.5, centred=centred)
    found = norm(x, weight, bias, 0.5, centred=centred)
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=2e-5, equal_nan=True)
