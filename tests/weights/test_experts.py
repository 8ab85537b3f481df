"""Sources whose rows are experts, and how checkpoints' keys become them."""

import pytest
import torch
from transformers import core_model_loading as ops

from shardwise.compat import Conversion
from shardwise.formats.bitsandbytes.source import Quantising, Scheme
from shardwise.formats.folder import ModelFolder
from shardwise.model.key_matching import stacked_experts
from shardwise.model.spec import from_folder
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.linear import multiply
from shardwise.weights import sources
from shardwise.weights.experts import Stacked, each_expert, experts_of
from shardwise.weights.sources import FileTensor, MemoryTensor
from tests.support import models

APART = {"gate": [(6, 64)] * 3, "up": [(6, 64)] * 3}
CONVERSIONS = {
    "apart": ({"down": [(6, 64)] * 3}, [ops.MergeModulelist(0)]),
    "apart and concatenated": (APART, [ops.MergeModulelist(0), ops.Concatenate(1)]),
    "concatenated by columns": ({"gate": [(3, 6, 64)], "up": [(3, 6, 64)]}, [ops.Concatenate(2)]),
    "transposed": ({"down": [(3, 6, 64)]}, [ops.Transpose(1, 2)]),
    "taken apart": ({"both": [(3, 6, 64)]}, [ops.Interleave(1)]),
    "interleaved": (APART, [ops.MergeModulelist(0), ops.Concatenate(1), ops.Interleave(1, inverse=True)]),
}


def quantised(source):
    if len(source.shape) == 3:
        return each_expert(source, quantised)
    return Quantising(source, Scheme("int8")).held("cpu")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", CONVERSIONS)
def test_converted_experts_are_those_of_transformers(kind, packed, monkeypatch):
    monkeypatch.setattr(sources, "TILE_BYTES", 1024)
    shapes, operations = CONVERSIONS[kind]
    keys = [(f"{pattern}{at}", pattern) for pattern in shapes for at in range(len(shapes[pattern]))]
    stored = {key: MemoryTensor(torch.randn(shapes[pattern][0])) for key, pattern in keys}
    stored = {key: quantised(source) if packed else source for key, source in stored.items()}
    conversion = Conversion(ops.WeightConverter(list(shapes), "experts", operations), "experts", keys)
    expected = conversion.run(type("Model", (), {"config": None}), lambda key: stored[key].read())["experts"]

    stack = stacked_experts(conversion, stored, tuple(expected.shape))
    assert stack.packed_bytes == (sum(each.packed_bytes for each in stored.values()) if packed else None)
    assert stack.held("cpu").packed_bytes == stack.packed_bytes
    for source in (stack, stack.held("cpu")):
        assert torch.equal(source.read(), expected)
        assert torch.equal(source.rows(1, 3), expected[1:])
        for expert, matrix in zip(experts_of(source), expected, strict=True):
            assert torch.equal(expert.rows(2, 5), matrix[2:5])
            weight = LazyWeight(expert, torch.float32, "cpu")
            for inputs_first, used in ((True, matrix), (False, matrix.T)):
                x, bias = torch.randn(2, len(used)), torch.randn(used.shape[1])
                found = multiply(x, weight, bias, inputs_first=inputs_first)
                # A packed product rounds each input to 16 bits, on the scale of the largest.
                rounding = x.abs().max() * used.abs().sum(0).max() * 2**-15 if packed else 0
                torch.testing.assert_close(found, x @ used + bias, atol=1e-5 + float(rounding), rtol=1.3e-6)


@pytest.mark.parametrize("apart", [True, False])
def test_each_expert_of_a_checkpoint_is_read_from_its_own_bytes(apart, tmp_path):
    model = models.build("mixtral")
    spec = from_folder(ModelFolder(str(models.save(model, tmp_path, save_original_format=apart))))
    stack = spec.sources[name := "model.layers.1.mlp.experts.down_proj"]
    assert isinstance(stack, Stacked) == apart
    assert isinstance(stack.expert(2), FileTensor)
    assert torch.equal(stack.expert(2).read(), model.get_parameter(name)[2])
