"""GPTQ and AWQ are multiplied without being dequantised, and from their files without being rearranged."""

import pytest
import torch

from shardwise.formats.integers.methods import Awq, Gptq
from shardwise.kernels.library import variant
from shardwise.weights.sources import MemoryTensor
from tests.support.formats import awq_parts, gptq_parts, random_integers
from tests.support.patches import forbidden

pytestmark = pytest.mark.skipif(not variant(), reason="needs the C kernels")


def source_of(layout, outputs, inputs, group):
    torch.manual_seed(outputs + inputs)
    drawn = random_integers(torch.empty(outputs, inputs), 4, group, ordered=layout == "desc_act")
    parts = awq_parts(drawn) if layout == "awq" else gptq_parts(drawn, 4, 2 if layout == "gptq_v2" else 1)
    settings = {"bits": 4, "group_size": group}
    method = Awq(settings) if layout == "awq" else Gptq(settings | {"format": layout.replace("desc_act", "gptq")})
    stored = {f"m.{key}": MemoryTensor(each.contiguous()) for key, each in parts.items()}
    return method.read("m.weight", stored), drawn.numbers


def assert_multiplies(source, numbers, rows, tolerance):
    x, bias = torch.randn(rows, numbers.shape[1]), torch.randn(len(numbers))
    found = source.matmul(x, bias, False, lambda tile: tile)
    torch.testing.assert_close(found, x @ numbers.T + bias, atol=tolerance, rtol=0)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "desc_act", "awq"])
@pytest.mark.parametrize("sizes", [(8, 32, 32), (200, 104, 32), (384, 320, 128), (136, 72, 12), (64, 96, -1)])
def test_products_read_the_files_own_words(layout, sizes, monkeypatch):
    source, numbers = source_of(layout, *sizes)
    monkeypatch.setattr("shardwise.weights.sources.TILE_BYTES", 5000)
    monkeypatch.setattr("shardwise.formats.integers.source.Repacked.rows", forbidden("nothing is rearranged"))
    for rows in (1, 2, 7, 200):
        assert_multiplies(source, numbers, rows, 1e-4)


def test_activation_order_permutes_the_input(monkeypatch):
    source, numbers = source_of("desc_act", 48, 256, 64)
    held, dy = source.held("cpu"), torch.randn(3, 48)
    monkeypatch.setattr("shardwise.kernels.matrix.PackedMatrix.torch_widened", forbidden("kernels read it"))
    for rows in (1, 40):
        assert_multiplies(held, numbers, rows, 2e-3)
    torch.testing.assert_close(held.matmul(dy, None, True, lambda tile: tile), dy @ numbers)
    assert torch.equal(held.read(), numbers)


def test_groups_of_unequal_sizes_keep_their_order():
    source, _ = source_of("desc_act", 16, 128, 32)
    source.parts["groups"].source.tensor[:40] = 0
    for each in (source, source.held("cpu")):
        assert_multiplies(each, source.read(), 2, 1e-4)
