import pytest
import torch
from torch import nn

from shardwise.model.lora.mixing import LoraStack
from shardwise.runtime.layers.adapters import hook_adapters, using_adapters

RANKS = {1: 3, 3: 37, 4: 8}  # the second adapter does not target this layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 3), (64, 96), (77, 115)])
def test_each_row_gets_the_update_of_its_own_adapter(variant, dtype, inputs, outputs):
    torch.manual_seed(0)
    layer, stack = nn.Linear(inputs, outputs).requires_grad_(False), LoraStack()
    stack.owners = torch.tensor([*RANKS]).repeat_interleave(torch.tensor([*RANKS.values()]))
    stack.down, stack.up = (torch.randn(len(stack.owners), size).to(dtype) / 4 for size in (inputs, outputs))
    stack.scales = stack.owners / 2
    layer.lora = stack
    assert hook_adapters(layer)
    for shape, count in [((1,), 1), ((7, 1), 7), ((1, 40), 40), ((6, 5), 6), ((18,), 6), ((2, 3), 1)]:
        x, numbers = torch.randn(*shape, inputs), torch.randint(5, (count,)) if count > 1 else torch.tensor([3])
        expected = layer(x).view(count, -1, outputs)
        for at, number in enumerate(numbers):
            down, up = (each[stack.owners == number].float() for each in (stack.down, stack.up))
            expected[at] += x.view(count, -1, inputs)[at] @ down.T @ up * number / 2
        with using_adapters(numbers):
            torch.testing.assert_close(layer(x), expected.view(*shape, outputs), atol=1e-4, rtol=1e-5)
