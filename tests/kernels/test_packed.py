import ctypes
import itertools
import mmap
import random
from dataclasses import replace
from functools import partial

import gguf
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardwise.formats.bitsandbytes.matrix import FourBits
from shardwise.formats.eight_bits.matrix import EightBits
from shardwise.formats.fp4.matrix import Mxfp4
from shardwise.formats.gguf.matrix import BLOCK_TYPES, GgufBlocks
from shardwise.kernels.linear import linear, linear_by_row, rough_linear
from shardwise.kernels.matrix import PackedMatrix
from shardwise.kernels.quantise import four_bit_table, to_four_bits
from shardwise.kernels.replay.cpu_graph import record
from tests.support.packed import KINDS, random_bytes, random_packed


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_gguf_blocks_are_what_the_gguf_package_reads(kind):
    weight = random_packed(kind, 5, 512)
    expected = gguf.quants.dequantize(weight.codes.numpy(), gguf.GGMLQuantizationType[kind])
    assert torch.equal(weight.torch_widened(), torch.from_numpy(expected))


def test_mxfp4_is_what_transformers_reads():
    codes, scales = random_bytes(7, 48), torch.arange(0, 252, 12, dtype=torch.uint8).view(7, 3)
    expected = convert_moe_packed_tensors(codes.view(1, 7, 3, 16), scales[None], dtype=torch.float32)
    assert torch.equal(Mxfp4(codes, scales).torch_widened(), expected[0].T)


@pytest.mark.parametrize("block", [(7, 50), (1, 50), (4, 16), (1, 25), (128, 128)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_eight_bits_take_the_scale_of_their_block(dtype, block):
    codes, scales = (torch.randn(7, 50) * 20).to(dtype), torch.rand(-(-7 // block[0]), -(-50 // block[1]))
    spread = scales[torch.arange(7) // block[0]][:, torch.arange(50) // block[1]]
    assert torch.equal(EightBits(codes, scales, block).torch_widened(), codes.float() * spread)


def test_parts_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="not an 8-bit matrix"):
        EightBits(torch.zeros(4, 64, dtype=torch.int8), torch.ones(4, 1), (1, 32))
    with pytest.raises(ValueError, match="not an MXFP4 matrix"):
        Mxfp4(random_bytes(4, 32), random_bytes(4, 1))
    with pytest.raises(ValueError, match="not rows of Q4_0"):
        GgufBlocks(random_bytes(4, 20), "Q4_0")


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
    parts = {name: how(part) for name, part in vars(weight).items() if isinstance(part, torch.Tensor)}
    return replace(weight, **parts)


@pytest.mark.parametrize("kind", KINDS)
def test_products_equal_those_of_the_dequantised_matrix(variant, kind, monkeypatch):
    torch.manual_seed(0)
    choose = random.Random(kind).choice
    unit = BLOCK_TYPES[kind].numbers if kind in BLOCK_TYPES else 32
    for rows, transposed in itertools.product([1, 1, 2, 3, 4, 7, 16, 33, 65], [False, True]):
        stored = choose([1, 2, 5, 18, 67]), unit * choose([1, 2, 3, 1280 // unit, 4352 // unit])
        block = choose([stored, (1, stored[1]), (1, 32), (4, 128), (128, 128), (3, 48)])
        weight = laid_out(random_packed(kind, *stored, block), choose([before_a_hole, with_gaps]))
        numbers = weight.torch_widened()
        weight, numbers = (weight.T, numbers.T) if transposed else (weight, numbers)
        x = before_a_hole(torch.randn(rows, numbers.shape[1]))
        bias = choose([None, torch.randn(len(numbers))])
        if variant != "off":
            monkeypatch.setattr(torch, "get_num_threads", partial(choose, [1, 2, 3]))
        assert torch.equal(weight.to(torch.float32), numbers)
        expected = x.double() @ numbers.double().T + (0 if bias is None else bias)
        rounding = 1e-6 * (x.abs() @ numbers.abs().T + 1)
        assert ((linear(x, weight, bias) - expected).abs() <= rounding).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_makes_no_dequantised_copy(variant, kind, dtype, monkeypatch):
    weight, x = random_packed(kind, 8, 256), torch.randn(1, 256).to(dtype)
    expected = (x.float() @ weight.torch_widened().T).to(dtype)
    if variant != "off":
        monkeypatch.delattr(PackedMatrix, "widened")
    torch.testing.assert_close(linear(x, weight), expected, atol=1e-4 if dtype is torch.float32 else 0.1, rtol=0.01)


def test_every_fp8_code_and_every_scale_widens_exactly(variant):
    every_byte = torch.arange(256).byte()
    every_half = torch.arange(-(2**15), 2**15).to(torch.int16)[:, None].view(torch.uint8)
    for weight in (
        EightBits(every_byte.view(torch.float8_e4m3fn).view(8, 32), torch.ones(1, 1), (8, 32)),
        Mxfp4(random_bytes(255, 16), every_byte[:255, None]),  # the last is no number
        GgufBlocks(torch.cat([every_half, torch.ones(2**16, 32, dtype=torch.uint8)], 1), "Q8_0"),
    ):
        torch.testing.assert_close(weight.to(torch.float32), weight.torch_widened(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_recorded_product_is_replayed(variant, kind):
    weight, x = random_packed(kind, 8, 256), torch.randn(1, 256)
    expected = -x @ weight.torch_widened().T
    with torch.inference_mode():
        y, replay = record(lambda fixed: linear(fixed, weight), x)
        x.neg_()
        replay()
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-5)


def test_one_row_takes_every_fp8_code_for_what_it_is(variant):
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[torch.arange(256), torch.arange(256) % 32] = torch.arange(256).byte()
    x = torch.logspace(-12, 12, 32)[None]
    for rows in (codes, codes[:127], codes[128:255]):  # with its two codes for NaN, and without
        weight = EightBits(rows.view(torch.float8_e4m3fn), torch.ones(1, 1), rows.shape)
        torch.testing.assert_close(linear(x, weight), x @ weight.torch_widened().T, atol=0, rtol=1e-6, equal_nan=True)


def test_a_drafts_product_is_within_two_percent(variant, monkeypatch):
    torch.manual_seed(0)
    choose = random.Random(0).choice
    for rows, columns in itertools.product([1, 2, 3, 4, 7, 40], [64, 96, 4352]):
        size = choose([18, 67]), columns
        codes, scales = map(before_a_hole, to_four_bits(torch.randn(size), "nf4", 64))
        weight, bias = FourBits(codes, four_bit_table("nf4"), scales, 64, size), choose([None, torch.randn(size[0])])
        x = before_a_hole(torch.randn(rows, columns) * (torch.arange(columns) >= 64 * (columns > 128)))
        if variant != "off":
            monkeypatch.setattr(torch, "get_num_threads", partial(choose, [1, 2, 3]))
        found, exact = rough_linear(x, weight, bias), linear(x, weight, bias)
        assert ((found - exact).square().mean(1).sqrt() < 0.02 * x.norm(dim=1)).all()
        assert found.allclose(exact, atol=1e-3) != (variant == "avx2" and columns % 64 == 0)


@pytest.mark.parametrize("most", [1, 3])
def test_each_row_can_have_tiles_of_its_own(variant, most):
    torch.manual_seed(0)
    weights = [[torch.randn(9, 64).half()], [random_packed("Q8_0", 4, 64), torch.randn(64, 5).T], [torch.randn(9, 64)]]
    x, y = torch.randn(3, 64), torch.empty(3, 9)
    linear_by_row(x, ((row, 4 * at, tile) for row in range(3) for at, tile in enumerate(weights[row])), y, most)
    expected = [torch.cat([tile.to(torch.float32) for tile in tiles]) @ x[row] for row, tiles in enumerate(weights)]
    torch.testing.assert_close(y, torch.stack(expected))
