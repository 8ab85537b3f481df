import ctypes
import itertools
import mmap
import random
from dataclasses import replace
from functools import partial

import gguf
import pytest
import torch
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardwise.formats.gguf.matrix import block_of
from shardwise.kernels.linear import linear, prepared_bytes, reads_in_place, rough_linear
from shardwise.kernels.lowering import record
from shardwise.kernels.matrix import FLOAT_FORMATS, PackedMatrix
from shardwise.kernels.quantise import four_bit_table, to_four_bits
from tests.support.packed import (
    GGUF_KINDS,
    KINDS,
    eight_bits,
    four_bits,
    fp4,
    gguf_matrix,
    integers,
    random_bytes,
    random_packed,
)


@pytest.mark.parametrize("kind", [*GGUF_KINDS, "TQ2_0"])
def test_gguf_blocks_are_what_the_gguf_package_reads(kind):
    weight = random_packed(kind, 5, 512)
    expected = gguf.quants.dequantize(weight.codes.numpy(), gguf.GGMLQuantizationType[kind])
    assert torch.equal(weight.torch_widened(), torch.from_numpy(expected))


def test_mxfp4_is_what_transformers_reads():
    codes, scales = random_bytes(7, 48), torch.arange(0, 252, 12, dtype=torch.uint8).view(7, 3)
    expected = convert_moe_packed_tensors(codes.view(1, 7, 3, 16), scales[None], dtype=torch.float32)
    assert torch.equal(fp4(codes, scales).torch_widened(), expected[0].T)


@pytest.mark.parametrize("block", [(7, 50), (1, 50), (4, 16), (1, 25), (128, 128)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_eight_bits_take_the_scale_of_their_block(dtype, block):
    codes, scales = (torch.randn(7, 50) * 20).to(dtype), torch.rand(-(-7 // block[0]), -(-50 // block[1]))
    spread = scales[torch.arange(7) // block[0]][:, torch.arange(50) // block[1]]
    assert torch.equal(eight_bits(codes, scales, block).torch_widened(), codes.float() * spread)


def before_a_hole(tensor):
    """The same numbers, at the very end of what may be read."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def with_gaps(tensor):
    """The same numbers, in rows that are further apart and start at odd addresses."""
    return torch.cat([tensor[:, :1], tensor], 1)[:, 1:]


def laid_out(weight, how):
    own = ("codes",) if weight.format.isupper() else ("codes", "scales", "table")  # GGUF's tables are the library's
    parts = {name: how(part) for name in own if (part := getattr(weight, name)) is not None}
    return replace(weight, **parts)


def dequantised(weight):
    """By the gguf library if it is one of GGUF's."""
    if not weight.format.isupper():
        return weight.torch_widened()
    codes = weight.codes.contiguous().numpy()
    return torch.from_numpy(gguf.dequantize(codes, gguf.GGMLQuantizationType[weight.format]))


def with_outliers(rows, columns):
    x = torch.randn(rows, columns) * torch.logspace(-3, 3, rows)[torch.randperm(rows), None]
    return torch.where(torch.rand(rows, columns) < 0.005, x * 3000, x)


def steps_of(x):
    """The step to which each input is rounded: a 32,767th of the largest of its run of 32."""
    return functional.max_pool1d(x.abs(), 32).repeat_interleave(32, 1) / 32767


def check_products(variant, kind, monkeypatch, counts):
    torch.manual_seed(len(counts))
    choose = random.Random(f"{kind} {counts}").choice
    unit = block_of(kind)[0] if kind in GGUF_KINDS else 32
    for rows, transposed in counts:
        stored = choose([1, 2, 5, 18, 67, 101]), unit * choose([1, 2, 3, 1280 // unit, 1056 // unit, 4352 // unit])
        block = choose([stored, (1, stored[1]), (1, 32), (4, 128), (128, 128), (3, 48)])
        weight = laid_out(random_packed(kind, *stored, block), choose([before_a_hole, with_gaps]))
        numbers = dequantised(weight)
        weight, numbers = (weight.T, numbers.T) if transposed else (weight, numbers)
        x = before_a_hole(with_outliers(rows, numbers.shape[1]))
        bias = choose([None, torch.randn(len(numbers))])
        if variant != "off":
            monkeypatch.setattr(torch, "get_num_threads", partial(choose, [1, 2, 3]))
        assert torch.equal(weight.to(torch.float32), numbers)
        error = linear(x, weight, bias) - (x.double() @ numbers.double().T + (0 if bias is None else bias))
        # An offset is multiplied apart from its integer, so float32's rounding is that of the largest number near it.
        near = numbers.abs() if transposed else functional.max_pool1d(numbers.abs(), 32).repeat_interleave(32, 1)
        allowed = 4e-6 * (x.abs() @ near.T + 1)
        if reads_in_place(x, weight) and not transposed and kind not in FLOAT_FORMATS:
            allowed += 0.51 * steps_of(x) @ numbers.abs().T
        assert (error.abs() <= allowed).all(), (rows, transposed, stored)


@pytest.mark.parametrize("kind", KINDS)
def test_products_equal_those_of_the_dequantised_matrix(variant, kind, monkeypatch):
    check_products(variant, kind, monkeypatch, [(1, False), (3, False), (21, False), (2, True)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_products_are_right_for_any_number_of_rows(variant, kind, monkeypatch):
    counts = itertools.product([1, 1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 65, 257, 260], [False, True])
    check_products(variant, kind, monkeypatch, list(counts))


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q5_1"])
def test_a_rows_result_does_not_depend_on_the_other_rows(variant, kind):
    torch.manual_seed(0)
    weight, x = random_packed(kind, 50, 512), with_outliers(32 if variant == "baseline" else 300, 512)
    whole, size = linear(x, weight), x.abs().sum(1, keepdim=True)
    for rows in (1, 3, 4, 7, 20):
        assert ((linear(x[-rows:], weight) - whole[-rows:]).abs() <= 2e-6 * size[-rows:]).all()


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_only_its_own_row(variant, kind, bad):
    weight = random_packed(kind, 7, 512)
    for rows in (1, 2, 4, 7, 20):
        x = torch.randn(rows, 512)
        x[rows // 2, 300] = bad
        assert torch.equal(linear(x, weight).isfinite(), (torch.arange(rows) != rows // 2)[:, None].expand(-1, 7))


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
@pytest.mark.parametrize("rows", [1, 2, 20])
def test_the_largest_integers_do_not_overflow(variant, size, rows):
    signed = eight_bits(torch.full((3, 512), -128, dtype=torch.int8), torch.ones(1, 1), (3, 512))
    zeros = torch.full((3, 1), 255, dtype=torch.uint8)
    unsigned = integers(torch.zeros(3, 256, dtype=torch.uint8), torch.ones(3, 1), zeros, 4, 512, 512)
    for weight, number in ((signed, -128), (unsigned, -255)):
        found = linear(torch.full((rows, 512), -float(size)), weight)
        torch.testing.assert_close(found, torch.full((rows, 3), -512.0 * size * number), atol=0, rtol=1e-5)


def test_a_type_that_no_kernel_knows_is_dequantised_by_gguf(variant):
    codes = gguf.quantize(torch.randn(4, 256).numpy(), gguf.GGMLQuantizationType.TQ1_0)
    weight, x = gguf_matrix(torch.from_numpy(codes), "TQ1_0"), torch.randn(1, 256)
    expected = torch.from_numpy(gguf.dequantize(codes, gguf.GGMLQuantizationType.TQ1_0))
    torch.testing.assert_close(linear(x, weight), x @ expected.T)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_makes_no_dequantised_copy(variant, kind, dtype, monkeypatch):
    weight, x = random_packed(kind, 8, 256), torch.randn(1, 256).to(dtype)
    expected = (x.float() @ weight.torch_widened().T).to(dtype)
    if variant != "off":
        monkeypatch.delattr(PackedMatrix, "to")
    torch.testing.assert_close(linear(x, weight), expected, atol=2e-3 if dtype is torch.float32 else 0.1, rtol=0.01)


def test_every_fp8_code_and_every_scale_widens_exactly(variant):
    every_byte = torch.arange(256).byte()
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16)[:, None].view(torch.uint8)
    for weight in (
        eight_bits(every_byte.view(torch.float8_e4m3fn).view(8, 32), torch.ones(1, 1), (8, 32)),
        fp4(random_bytes(128, 16), every_byte.view(torch.float8_e4m3fn).view(128, 2), torch.ones(1, 1)),
        gguf_matrix(torch.cat([every_byte.view(64, 4), random_bytes(64, 32)], 1), "NVFP4"),
        fp4(random_bytes(255, 16), every_byte[:255, None]),  # the last is no number
        gguf_matrix(torch.cat([every_half, torch.ones(2**16, 32, dtype=torch.uint8)], 1), "Q8_0"),
    ):
        torch.testing.assert_close(weight.to(torch.float32), dequantised(weight), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_product_is_replayed(variant, kind):
    weight, x = random_packed(kind, 8, 256), torch.randn(1, 256)
    expected = -x @ weight.torch_widened().T
    with torch.inference_mode():
        y, replay = record(lambda fixed: linear(fixed, weight), x)
        x.neg_()
        replay()
    torch.testing.assert_close(y, expected, atol=2e-3, rtol=0)


def test_a_recorded_steps_products_share_their_scratch(monkeypatch):
    monkeypatch.setattr("shardwise.kernels.replay.cpu_graph.MOST_BYTES", 2 * prepared_bytes(4, 256))
    weight, x = random_packed("Q8_0", 8, 256), torch.randn(4, 256)
    with torch.inference_mode():
        _, replay = record(lambda fixed: sum(linear(fixed, weight) for _ in range(5)), x)
    assert replay or not reads_in_place(x, weight)


def test_one_row_takes_every_fp8_code_for_what_it_is(variant):
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[torch.arange(256), torch.arange(256) % 32] = torch.arange(256).byte()
    x = torch.logspace(-12, 12, 32)[None]
    for rows in (codes, codes[:127], codes[128:255]):  # with its two codes for NaN, and without
        weight = eight_bits(rows.view(torch.float8_e4m3fn), torch.ones(1, 1), rows.shape)
        torch.testing.assert_close(linear(x, weight), x @ weight.torch_widened().T, atol=0, rtol=1e-6, equal_nan=True)


def test_a_drafts_product_is_within_two_percent(variant, monkeypatch):
    torch.manual_seed(0)
    choose = random.Random(0).choice
    for rows, columns in itertools.product([1, 2, 3, 4, 7, 30], [64, 96, 4352]):
        size = choose([18, 67]), columns
        codes, scales = map(before_a_hole, to_four_bits(torch.randn(size), "nf4", 64))
        weight, bias = four_bits(codes, four_bit_table("nf4"), scales, 64, size), choose([None, torch.randn(size[0])])
        x = before_a_hole(torch.randn(rows, columns) * (torch.arange(columns) >= 64 * (columns > 128)))
        if variant != "off":
            monkeypatch.setattr(torch, "get_num_threads", partial(choose, [1, 2, 3]))
        if not reads_in_place(x, weight):
            continue
        found, exact = rough_linear(x, weight, bias), linear(x, weight, bias)
        assert ((found - exact).square().mean(1).sqrt() < 0.02 * x.norm(dim=1)).all()
        assert found.allclose(exact, atol=1e-3) != (variant == "avx2" or rows >= 4)
