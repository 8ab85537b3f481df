"""The kernel that computes a block's experts together, against float64 arithmetic on the dequantised matrices."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from shardwise.kernels.mixture import StoredExpert, activation_like, mixture, stored_expert
from tests.support.packed import random_packed


def gated(function):
    return lambda rows: function(*rows.chunk(2, -1))


def clamped(gate, up, limit=7):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)


KNOWN = {
    "silu": gated(lambda gate, up: functional.silu(gate) * up),
    "gelu": gated(lambda gate, up: functional.gelu(gate, approximate="tanh") * up),
    "limited silu": gated(lambda gate, up: functional.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5)),
    "clamped": gated(partial(clamped, limit=2)),
    "gpt-oss": lambda rows: clamped(rows[..., ::2], rows[..., 1::2]),
    "squared relu": lambda rows: rows.relu().square(),
}
UNKNOWN = {
    "exact gelu": gated(lambda gate, up: functional.gelu(gate) * up),
    "gate second": gated(lambda up, gate: functional.silu(gate) * up),
    "limited after": gated(lambda gate, up: functional.silu(gate).clamp(max=7) * up.clamp(-7, 7)),
    "far limit": gated(lambda gate, up: functional.silu(gate.clamp(max=1000)) * up),
    "relu": torch.relu,
}


@pytest.fixture(autouse=True)
def _needs_kernels(variant):
    if variant == "off":
        pytest.skip("the fallback is tested with the layers")


def random_matrix(kind, rows, columns):
    if isinstance(kind, torch.dtype):
        matrix = (torch.randn(rows, columns) / 2).to(kind)
        return matrix, matrix.double()
    packed = random_packed(kind, rows, columns)
    return packed, packed.torch_widened().double()


@pytest.mark.parametrize("name", KNOWN)
def test_the_sums_and_their_gradients_are_right_in_any_waves(name, monkeypatch):
    torch.manual_seed(0)
    choose, own = random.Random(name).choice, KNOWN[name]
    monkeypatch.setattr(torch, "get_num_threads", partial(choose, [1, 2, 3]))
    for tokens, count, active in [(1, 9, 4), (3, 2, 1), (19, 13, 3), (150, 3, 2)]:
        kinds = choose([[torch.float32, torch.bfloat16], ["Q8_0", "fp8", "mxfp4"], ["Q4_0", torch.float16]])
        width, inner = (choose([32, 96, 288] if isinstance(kinds[0], str) else [5, 50, 101]) for _ in range(2))
        pieces = [inner] if name == "squared relu" else choose([[inner, inner], [2 * inner]])
        order = choose([None, torch.randperm(sum(pieces))])
        shapes = [(width, inner), *((rows, width) for rows in pieces)]
        experts = [[random_matrix(choose(kinds), *shape) for shape in shapes] for _ in range(count)]
        x, gates = torch.randn(tokens, width) / 4, torch.rand(tokens, active)
        chosen = torch.rand(tokens, count).topk(active).indices
        biases = choose([[None, None], [torch.randn(tokens, active, size) for size in (sum(pieces), width)]])

        wide_x, wide_gates, grad = x.double().requires_grad_(), gates.double().requires_grad_(), torch.randn_like(x)
        expected = torch.zeros(tokens, width, dtype=torch.float64)
        for index, ((_, down), *first) in enumerate(experts):
            rows, places = torch.where(chosen == index)
            before, after = (0 if bias is None else bias[rows, places] for bias in biases)
            first = torch.cat([numbers for _, numbers in first])[slice(None) if order is None else order]
            outputs = own(wide_x[rows] @ first.T + before) @ down.T + after
            expected = expected.index_add(0, rows, outputs * wide_gates[rows, places, None])
        expected.backward(grad)

        tables = [(StoredExpert * count)() for _ in range(choose([1, 2, 5]))]
        for index, expert in enumerate(experts):
            choose(tables)[index] = stored_expert([matrix for matrix, _ in expert], order)
        inputs, y, x_grad = (x, chosen, gates, *biases, activation_like(own)), torch.empty_like(x), torch.empty_like(x)
        mixture(tables, inner, (*inputs, None), y)
        gates_grad = mixture(tables, inner, (*inputs, grad), x_grad)
        for found, wanted in ((y, expected), (x_grad, wide_x.grad), (gates_grad, wide_gates.grad)):
            # A number that rounding takes over a limit changes its own token's gradient.
            errors = (found - wanted).abs().amax(1) / wanted.abs().max()
            assert (errors > 3e-4).sum() <= (tokens // 50 if found is x_grad else 0)


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_activation_that_is_only_similar_is_not_taken(name):
    assert activation_like(UNKNOWN[name]) is None


def test_a_matrix_that_is_stored_the_other_way_round_is_not_taken():
    matrix = torch.ones(4, 4)
    assert stored_expert([matrix, matrix], None) is not None
    assert stored_expert([matrix, matrix.T], None) is None and stored_expert([None, matrix], None) is None
