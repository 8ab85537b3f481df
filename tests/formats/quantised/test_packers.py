"""The GPTQ and AWQ tensors that the other tests make are those that AutoGPTQ and AutoAWQ make.

Neither library installs beside a current transformers, so these skip unless they are given apart:

    pip install --no-deps --target /tmp/packers auto-gptq==0.7.1 autoawq==0.2.7.post3
    pytest tests/formats/quantised/test_packers.py -m slow -o pythonpath=/tmp/packers
"""

import importlib
import importlib.util
import sys
from types import ModuleType

import pytest
import torch

from shardwise.formats.integers.methods import Awq, Gptq
from shardwise.weights.sources import MemoryTensor
from tests.support.formats import awq_parts, gptq_parts, random_integers

pytestmark = pytest.mark.slow


def imported(name, monkeypatch):
    """Without its packages' `__init__` files, which import what transformers no longer has."""
    top, *inner, _ = name.split(".")
    found = importlib.util.find_spec(top) or pytest.skip(f"needs {top}")
    for depth in range(len(inner) + 1):
        package = ModuleType(".".join([top, *inner[:depth]]))
        package.__path__ = ["/".join([*found.submodule_search_locations, *inner[:depth]])]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)


def linear_of(drawn):
    layer = torch.nn.Linear(*drawn.numbers.shape[::-1], bias=False)
    layer.weight.data = drawn.numbers.clone()
    return layer


def assert_alike(theirs, parts, method, numbers):
    stored = {name: getattr(theirs, name) for name in parts}
    for name, tensor in parts.items():
        assert torch.equal(stored[name], tensor.to(stored[name].dtype)), name
    ours = method.read("x.weight", {f"x.{name}": MemoryTensor(tensor) for name, tensor in stored.items()})
    assert torch.equal(ours.read(), numbers)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("group", "ordered"), [(32, False), (32, True), (-1, False)])
def test_autogptq(bits, group, ordered, monkeypatch):
    library = imported("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)
    torch.manual_seed(0)
    drawn = random_integers(torch.empty(96, 128), bits, group, ordered)
    drawn.zeros.clamp_(min=1)  # it cannot store a zero point of 0
    drawn.numbers = (drawn.codes - drawn.zeros[:, drawn.groups]) * drawn.scales[:, drawn.groups].float()
    theirs = library.QuantLinear(bits, group, 128, 96, False)
    theirs.pack(linear_of(drawn), drawn.scales.float(), drawn.zeros.float(), drawn.groups)
    method = Gptq({"bits": bits, "group_size": group, "desc_act": ordered})
    assert_alike(theirs, gptq_parts(drawn, bits, version=1), method, theirs(torch.eye(128)).T)


@pytest.mark.parametrize("group", [32, 128])
def test_autoawq(group, monkeypatch):
    library = imported("awq.modules.linear.gemm", monkeypatch)
    torch.manual_seed(0)
    drawn = random_integers(torch.empty(96, 128), 4, group)
    theirs = library.WQLinear_GEMM.from_linear(linear_of(drawn), 4, group, False, drawn.scales.T.float(), drawn.zeros.T)
    numbers = library.dequantize_gemm(theirs.qweight, theirs.qzeros, theirs.scales.float(), 4, group)
    assert_alike(theirs, awq_parts(drawn), Awq({"group_size": group}), numbers.T)
