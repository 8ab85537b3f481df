"""transformers with bitsandbytes, and plain transformers on the same weights dequantised."""

import math

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from tests.support import models

bitsandbytes = pytest.importorskip("bitsandbytes")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SCHEMES = {
    "nf4": NF4,
    "fp4-double": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}

_dequantise = torch.library.get_kernel("bitsandbytes::dequantize_4bit", "CPU")


def _as_one_row(codes, scales, block, kind, shape, dtype):
    """With AVX-512, bitsandbytes takes the wrong scales for a matrix whose rows are not whole blocks."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    return _dequantise.call_boxed(keys, codes, scales, block, kind, [1, math.prod(shape)], dtype).view(shape)


_library = torch.library.Library("bitsandbytes", "IMPL")
_library.impl("dequantize_4bit", _as_one_row, "CPU", allow_override=True)


def quantised(folder, **settings):
    """With no settings, as the folder has it."""
    config = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if settings else {}
    auto = models.auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **config)
    for module in model.modules():  # with AVX-512 it would repack its weights, and compute in bfloat16
        module.support_avx512bf16_for_cpu = False
    return model


def dequantised(original, packed):
    """The model in the folder `original`, with the numbers that `packed` stands for."""
    model, count = models.reference(original), 0
    for name, module in packed.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bitsandbytes.nn.Linear8bitLt):
            weight = bitsandbytes.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        layer, count = model.get_submodule(name), count + 1
        layer.weight.data.copy_(weight.T if isinstance(layer, Conv1D) else weight)
    assert count
    return model
