import random
from functools import partial

import pytest
import torch

from shardwise.kernels.quantise import four_bit_table, to_four_bits
from tests.kernels.test_packed import before_a_hole

theirs = pytest.importorskip("bitsandbytes.functional")
pytestmark = pytest.mark.parametrize("kind", ["nf4", "fp4"])


def assert_as_bitsandbytes(numbers, kind, block=64):
    codes, scales = to_four_bits(numbers, kind, block)
    expected, state = theirs.quantize_4bit(numbers.float().contiguous(), blocksize=block, quant_type=kind)
    assert torch.equal(codes, expected.flatten())
    torch.testing.assert_close(scales, state.absmax, atol=0, rtol=0, equal_nan=True)


def test_the_tables_are_those_of_bitsandbytes(kind):
    assert torch.equal(four_bit_table(kind).view(torch.int32), theirs.get_4bit_type(kind, "cpu").view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_random_matrices_get_the_codes_and_scales_of_bitsandbytes(variant, kind, dtype, monkeypatch):
    torch.manual_seed(0)
    choose = random.Random(f"{kind} {dtype}").choice
    if variant != "off":
        monkeypatch.setattr(torch, "get_num_threads", partial(choose, [1, 2, 3]))
    for _ in range(20):
        rows, columns = choose([1, 3, 16, 67]), choose([1, 5, 64, 80, 129, 512])
        numbers = torch.randn(rows, columns) * torch.randn(rows, 1).mul(4).exp() * choose([1, 1e-4, 1e-39])
        assert_as_bitsandbytes(choose([before_a_hole, torch.t])(numbers.to(dtype)), kind, choose([64, 64, 128, 4096]))


def test_numbers_beside_the_midpoints_fall_on_the_same_side(variant, kind):
    torch.manual_seed(0)
    values = four_bit_table(kind).sort().values
    middles = (values[:-1] + values[1:]) / 2
    for largest in [1, *torch.rand(20)]:
        exact = middles * largest
        near = torch.cat([torch.ones(1) * largest, exact, exact.nextafter(exact + 1), exact.nextafter(exact - 1)])
        assert_as_bitsandbytes(torch.cat([near, values * largest, torch.tensor([0.0, -0.0]), near]), kind)


@pytest.mark.parametrize("odd", [0.0, torch.inf, -torch.inf, torch.nan, 3e38])
def test_blocks_of_zeros_and_numbers_that_are_not_finite(variant, kind, odd):
    numbers = torch.zeros(64 * 3 + 7)
    numbers[[70, 130, 195]], numbers[131] = odd, 1
    assert_as_bitsandbytes(numbers, kind)
