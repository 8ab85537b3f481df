"""torch's fused attention, restricted to the kernels that stay fast when sequence lengths keep changing."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise.machine.capabilities import capabilities

# cuDNN's kernel, the default on some GPUs, is left out because it builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float = 0.0, **options: Any
) -> Tensor:
    with sdpa_kernel(_BACKENDS) if capabilities(query.device).fused_attention else nullcontext():
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout, **options)
