"""Tiny mixtures of experts, one for each way in which transformers stacks and computes them."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support import models

_COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 96,
    "num_experts_per_tok": 2,
    "vocab_size": models.VOCABULARY,
    "bos_token_id": models.END,
    "eos_token_id": models.END,
    "pad_token_id": 0,
}
MIXTURES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24},  # stored apart
    "granitemoe": {"num_local_experts": 8, "intermediate_size": 16},  # stored stacked, and square
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8, "sliding_window": 5},  # transposed, interleaved, with biases
    "llama4_text": {"num_local_experts": 8, "head_dim": 8, "intermediate_size_mlp": 24},  # weights the inputs
    "jetmoe": {"num_local_experts": 8, "kv_channels": 8},  # parallel experts, in attention too
}
_FOLDER = tempfile.TemporaryDirectory(prefix="shardwise-mixtures-")


def build(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | MIXTURES[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.2 * noise + (parameter.ndim == 1 and key.endswith("weight")))
    return model


@functools.cache
def folder(kind, dtype=torch.float32, **changes):
    """Tests must not change it."""
    return models.save(build(kind, **changes).to(dtype), Path(tempfile.mkdtemp(dir=_FOLDER.name)))


def dequantised(path, **settings):
    """Plain transformers, with each linear layer and each expert as bitsandbytes gives it back from 4 or 8 bits."""
    from tests.support import quantised

    functional = quantised.bitsandbytes.functional
    model = quantised.dequantised(path, quantised.quantised(path, **settings))
    for name, stack in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        flipped = getattr(owner, "is_transposed", "Llama4" in type(owner).__name__)
        for expert in (stack.data.mT if flipped else stack.data) if stack.ndim == 3 else ():
            if settings.get("load_in_8bit"):
                codes, scales, _ = functional.int8_vectorwise_quant(expert.half().contiguous())
                expert.copy_(functional.int8_vectorwise_dequant(codes, scales))
            else:
                kind, nested = settings["bnb_4bit_quant_type"], settings.get("bnb_4bit_use_double_quant", False)
                packed = functional.quantize_4bit(expert.contiguous(), quant_type=kind, compress_statistics=nested)
                expert.copy_(functional.dequantize_4bit(*packed))
    return model
