import gguf
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardwise.kernels.packed.eight_bits import EightBits
from shardwise.kernels.packed.gguf_blocks import BLOCK_TYPES, GgufBlocks
from shardwise.kernels.packed.mxfp4 import Mxfp4
from tests.support.packed import random_bytes, random_packed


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
