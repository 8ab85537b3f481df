"""Each Triton kernel against torch on the host: under the interpreter, and on CUDA where there is a card.

The interpreter's bfloat16 products are wrong, so only a card is given that dtype.
"""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from shardwise.kernels.encoding import ENCODED, encoding_of
from shardwise.kernels.gpu import products
from shardwise.kernels.int8_cache import quantised, restored
from shardwise.kernels.linear import linear
from shardwise.kernels.matrix import format_of
from shardwise.kernels.step_attention import StepAttention
from tests.kernels.gpu.cases import KINDS, least_columns, moved, random_matrix
from tests.kernels.test_packed import dequantised
from tests.kernels.test_step_attention import lookup_of
from tests.support.triton_kernels import interpreted, needs_triton

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
USUAL = ("Q4_K", "int4", "IQ3_XXS")


def drawn(check, device, seed, *arguments):
    torch.manual_seed(seed)
    choose = random.Random(f"{seed} {arguments}").choice
    dtype = choose([*TOLERANCES] if device.startswith("cuda") else [torch.float32, torch.float16])
    with interpreted() if device.startswith("sim") else nullcontext():
        check(device, dtype, choose, *arguments)


def assert_near(found, expected, dtype):
    """Each row is held to its own largest number."""
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    allowed = TOLERANCES[dtype] * (expected.abs().amax(-1, keepdim=True) + expected.abs().mean())
    assert ((found.cpu().double() - expected).abs() <= allowed).all()


def numbers_of(matrix):
    return (matrix if torch.is_tensor(matrix) else dequantised(matrix)).double()


def drawn_shape(kind, choose, most_columns):
    unit = least_columns(kind)
    rows, columns = choose([2, 8, 13, 35]), unit * choose([1, min(3, most_columns // unit), most_columns // unit])
    return rows, columns, choose([(rows, columns), (1, columns), (1, 32), (4, 128)])


def check_matrix(device, dtype, choose, kind):
    matrix = random_matrix(kind, *drawn_shape(kind, choose, 800))
    numbers, there = numbers_of(matrix), products.described(moved(matrix, device))
    torch.testing.assert_close(there.dequantised(torch.float32).cpu().double(), numbers, atol=1e-6, rtol=1e-6)
    wanted = torch.randint(len(numbers), (2, 3))
    assert_near(there.dequantised(dtype, wanted.to(device)), numbers[wanted], dtype)
    for rows in (1, choose([2, 16, 17, 70])):
        x, bias = torch.randn(rows, numbers.shape[1]).to(dtype), choose([None, torch.randn(len(numbers))])
        found = there.product(x.to(device), None if bias is None else bias.to(device))
        assert_near(found, x.double() @ numbers.T + (0 if bias is None else bias), dtype)


def check_experts(device, dtype, choose, kind):
    shape, pieces, active = drawn_shape(kind, choose, 256), choose([1, 2]), choose([1, 2])
    experts = [[random_matrix(kind, *shape) for _ in range(pieces)] for _ in range(4)]
    order = choose([None, torch.randperm(pieces * shape[0])])
    numbers = torch.stack([torch.cat([numbers_of(each) for each in expert]) for expert in experts])
    numbers = numbers if order is None else numbers[:, order]
    held = [[moved(each, device) for each in expert] for expert in experts]
    stack = products.stacked(held, order)
    for tokens, transposed in ((2, False), (choose([5, 90]), False), (choose([1, 5, 90]), True)):
        chosen = torch.tensor([0, 1, 3])[torch.randint(3, (tokens, active))]  # One expert has no rows.
        weights = (numbers.mT if transposed else numbers)[chosen.flatten()]
        x = torch.randn(tokens * choose([1, active]), weights.shape[2]).to(dtype)
        bias = choose([None, torch.randn(4, weights.shape[1])])
        expected = (weights @ x.double().repeat_interleave(len(weights) // len(x), 0)[..., None])[..., 0]
        given = x.to(device), None if bias is None else bias.to(device), *products.routed(chosen.to(device), 4)
        found = replace(stack, transposed=transposed).product(*given)
        assert_near(found, expected + (0 if bias is None else bias[chosen.flatten()]), dtype)


def check_linear(device, dtype, choose):
    """Many rows, and backward's transposed matrix, take the dequantiser."""
    matrix = random_matrix("Q8_0", 5, 64)
    for shape, transposed in (((2, 1), False), ((65,), False), ((3,), True)):
        numbers, there = (each.T if transposed else each for each in (numbers_of(matrix), moved(matrix, device)))
        x, bias = torch.randn(numbers.shape[1], *shape).movedim(0, -1).to(dtype), torch.randn(len(numbers))
        assert_near(linear(x.to(device), there, bias.to(device)), x.double() @ numbers.T + bias, dtype)


def check_gate(device, dtype, choose):
    x, alternating = (6 * torch.randn(3, 2 * choose([5, 300]))).to(dtype), choose([False, True])
    gate, up = x.double().unflatten(1, (-1, 2) if alternating else (2, -1)).unbind(2 if alternating else 1)
    slope, cubic, limit, shift = choose([(1.0, 0.0, torch.inf, 0.0), (1.6, 0.07, 7.0, 1.0)])
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    expected = gate * torch.sigmoid(slope * gate + cubic * gate**3) * (up + shift)
    assert_near(products.gated(x.to(device), 1 + alternating, slope, cubic, limit, shift), expected, dtype)


def check_attention(device, dtype, choose, longest=150, in_8_bits=False):
    lengths, key_heads = [longest, choose([1, 64, 65])], choose([1, 2])
    heads, size, spare = key_heads * choose([1, 3, 20]), choose([7, 32, 40]), choose([0, 1])
    value_size, capacity = choose([size, 6, 48]), longest + 2
    query = (torch.randn(2 + spare, size, heads).mT * choose([1, 20])).to(dtype)
    stored = torch.randn(capacity, key_heads, size + value_size).to(dtype)
    stored = quantised(stored) if in_8_bits else stored
    exact = restored(stored, dtype).float()
    lookup = lookup_of([(2 + torch.randperm(longest))[:each].tolist() for each in lengths], capacity, spare, longest)
    by_distance = torch.randn(choose([1, heads]), longest).masked_fill(torch.arange(longest) >= 70, -torch.inf)
    bias = choose([None, by_distance[:, torch.sub(*lookup.positions)].transpose(0, 1)])
    softcap, sinks = choose([None, 2.0]), choose([None, 3 * torch.randn(heads)])
    expected = StepAttention(lookup, bias)._in_torch(query.float(), exact, value_size, 0.3, softcap, sinks)
    query, stored, bias, sinks = (each if each is None else each.to(device) for each in (query, stored, bias, sinks))
    found = StepAttention(lookup.on(torch.device(device)), bias)(query, stored, value_size, 0.3, softcap, sinks)
    assert_near(found[:2], expected[:2].double(), dtype)
    assert found.isfinite().all()


def check_nan_stays_in_its_row(device, dtype, choose):
    stored = torch.ones(6, 1, 16, dtype=dtype)
    stored[3, 0, choose([3, 12])] = torch.nan
    attention = StepAttention(lookup_of([[2, 3, 4], [2, 5]], 6).on(torch.device(device)), None)
    found = attention(torch.ones(2, 1, 8, device=device), stored.to(device), 8, 1.0, None, None).cpu()
    assert found[0].isnan().any() and (found[1] == 1).all()


def cases(seeds):
    """Yields each case, and whether `make test` has it."""
    for seed in range(seeds):
        for check in (check_matrix, check_experts):
            yield from (((check, seed, kind), seed == 0 and kind in USUAL) for kind in KINDS)
    for check, count in ((check_linear, 2), (check_gate, 6), (check_attention, 24), (check_nan_stays_in_its_row, 4)):
        yield from (((check, seed), seed < 2) for seed in range(count))
    yield from (((check_attention, seed, 150, True), seed < 1) for seed in range(12))
    yield (check_attention, 0, 4200), False  # Its tiles are joined in two turns.


def name_of(case):
    return "-".join([case[0].__name__.removeprefix("check_"), *map(str, case[1:])])


@needs_triton
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (not usual)) for case, usual in cases(2)], ids=name_of
)
def test_under_the_interpreter(simulator, case):
    simulator(drawn, case[0], "sim:1", *case[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case, usual in cases(1) if usual], ids=name_of)
def test_on_cuda(case):
    drawn(case[0], "cuda:0", *case[1:])


def test_every_encoding_is_tested_and_fits_the_decoders_word():
    assert {format_of(random_matrix(kind, 1, 256)) for kind in KINDS if kind != "plain"} == ENCODED - {"plain"}
    for name in ENCODED:
        fields = [field for term in encoding_of(name, True) for factor in term for field in factor.fields]
        assert all(size * count <= 64 for size, _, count in (field.words for field in fields)), name
