import pytest
import torch

from shardwise.runtime.layers.fused import TanhGelu
from shardwise.runtime.layers.linear import SourcedLinear


@pytest.mark.parametrize("changed", [False, True])
def test_backward_makes_an_activation_again_unless_it_was_changed(changed):
    x, layer, kept = torch.linspace(-2, 2, 24).view(3, 8).requires_grad_(), SourcedLinear(8, 2), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: (kept.add(each.data_ptr()), each)[1], lambda each: each):
        hidden = TanhGelu()(x)
        layer(hidden.add_(1) if changed else hidden).sum().backward()
    assert (hidden.data_ptr() in kept) == changed
    torch.testing.assert_close(layer.weight.grad, hidden.sum(0).expand(2, 8))
