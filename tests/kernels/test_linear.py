import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.kernels import library
from shardwise.kernels.linear import add_product, linear
from tests.support.packed import four_bits

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def misaligned(tensor):
    """The same numbers at an odd address, as a file may hold them."""
    raw = bytearray(b"\0" + tensor.flatten().clone().view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(raw, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.skipif(not shutil.which("cc"), reason="no compiler")
def test_installing_builds_the_kernels():
    assert "baseline" in library.usable_variants()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 17) | st.integers(1, 70),
    inputs=st.integers(1, 150) | st.sampled_from([1030, 4200]),
    outputs=st.integers(1, 250),
    dtype=st.sampled_from(DTYPES),
    order=st.sampled_from(["out-in", "in-out", "strided", "with-gaps"]),
    biased=st.booleans(),
    threads=st.integers(1, 3),
)
def test_equals_torch(variant, rows, inputs, outputs, dtype, order, biased, threads):
    torch.manual_seed(0)
    x, weight = torch.randn(inputs, rows).T, torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs) if biased else None
    stored = {
        "out-in": misaligned(weight),
        "in-out": misaligned(weight.T).T,
        "strided": weight.repeat_interleave(2, 1)[:, ::2],
        "with-gaps": weight.repeat(1, 2)[:, :inputs],
    }
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    found = linear(x, stored[order], bias)
    torch.set_num_threads(before)
    torch.testing.assert_close(
        found, torch.nn.functional.linear(x, weight.float(), bias), atol=1e-4 + inputs * 2e-7, rtol=1e-5
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_every_half_precision_number_widens_exactly(variant, dtype, inputs_first):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = torch.stack([numbers, torch.zeros_like(numbers)], 1)
    found = linear(torch.ones(1, 2), weight.T.contiguous().T if inputs_first else weight)
    torch.testing.assert_close(found[0], numbers.float(), atol=0, rtol=0, equal_nan=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rows=st.sampled_from([1, 2, 5, 9, 17, 64, 65]),
    stored=st.tuples(st.integers(1, 70), st.integers(1, 9).map(lambda n: 16 * n) | st.integers(1, 40)),
    block=st.sampled_from([32, 64, 256]),
    transposed=st.booleans(),
)
def test_four_bits_equal_the_numbers_that_they_stand_for(variant, rows, stored, block, transposed):
    torch.manual_seed(0)
    count = stored[0] * stored[1]
    codes, table, scales = torch.randint(16, (count + count % 2,)), torch.randn(16), torch.rand(-(-count // block))
    packed = misaligned((codes[::2] * 16 + codes[1::2]).byte())
    weight = four_bits(packed, table, scales, block, stored, transposed=transposed)
    numbers = (table[codes[:count]] * scales.repeat_interleave(block)[:count]).view(stored)
    numbers = numbers.T if transposed else numbers
    x, bias = torch.randn(rows, numbers.shape[1]), torch.randn(len(numbers))
    assert torch.equal(weight.to(torch.float32), numbers)
    torch.testing.assert_close(linear(x, weight, bias), x @ numbers.T + bias, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 4, 20])
def test_infinity_and_nan_reach_their_own_outputs_and_no_others(variant, rows):
    x, weight = torch.ones(rows, 37), torch.ones(29, 37)
    x[0, 36], weight[28, 0] = torch.inf, torch.nan
    torch.testing.assert_close(linear(x, weight), x @ weight.T, equal_nan=True)


def test_shapes_are_checked(variant):
    with pytest.raises(ValueError, match="cannot multiply"):
        linear(torch.ones(2, 3), torch.ones(4, 5))


def test_products_of_ever_new_shapes_do_not_pile_up_memory():
    script = """
import torch
from shardwise.machine.host import resident_memory
from shardwise.kernels.linear import add_product, linear
from shardwise.machine.process import process_settings
(call := process_settings(release_freed=False)).__enter__()
weight = torch.ones(256, 256)
linear(torch.ones(64, 256), weight)
before = resident_memory()
for rows in range(40, 640):
    linear(torch.ones(rows, 256), weight)
print((resident_memory() - before) >> 20)
"""
    inherited = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=inherited)) < 40


@pytest.mark.parametrize("onednn", [False, True])
def test_transposed_products_are_right_by_either_library(monkeypatch, onednn):
    monkeypatch.setattr("shardwise.kernels.linear._ONEDNN_ALWAYS", onednn and torch.backends.mkldnn.is_available())
    left, right, total = torch.randn(90, 70).T, torch.randn(90, 50).T, torch.ones(70, 50)
    add_product(total, left, right, 2)
    for found in (linear(left, right), (total - 1) / 2):
        torch.testing.assert_close(found, left @ right.T, atol=1e-4, rtol=0)
