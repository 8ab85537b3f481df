"""transformers' rotary parameters, from the metadata and the tensors in which GGUF keeps them."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.formats.gguf.metadata import Metadata

ROPE_TENSORS = _FREQUENCIES, _LONG, _SHORT = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_YARN = {
    "attn_factor": ("attention_factor", float),
    "beta_fast": ("beta_fast", float),
    "beta_slow": ("beta_slow", float),
    "log_multiplier": ("mscale_all_dim", float),
    "truncate": ("truncate", bool),
}


def rope_parameters(keys: Metadata, size: int) -> dict[str, Any]:
    """`size` is how many numbers of each head are rotated."""
    theta, context = keys.get("rope.freq_base", float, 1e4), keys.size("context_length")
    original = keys.size("rope.scaling.original_context_length", context)
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0)) or 1.0
    kind = keys.get("rope.scaling.type", str, "linear")
    factors = {key: _factors(keys, key, size) for key in ROPE_TENSORS if key in keys.tensors}
    scaling: dict[str, Any]
    if factors.keys() == {_LONG, _SHORT} and kind != "yarn" and factor == 1:
        attention = keys.get("rope.scaling.attn_factor", float, 1.0)
        scaling = _long_rope(factors[_SHORT], factors[_LONG], original, context, attention)
    elif factors.keys() == {_FREQUENCIES} and factor == 1:
        scaling = _llama3(factors[_FREQUENCIES], theta, context)
    elif factors or kind not in ("none", "linear", "yarn"):
        raise keys.invalid("rope.scaling.type", f"is {' with '.join([kind, *factors])}")
    elif kind == "none" or factor == 1:
        scaling = {"rope_type": "default"}
    elif kind == "linear":
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        given = {f"rope.scaling.yarn_{key}": ours for key, ours in _YARN.items()}
        scaling |= {ours: keys.get(key, kind) for key, (ours, kind) in given.items() if key in keys}
        scaling |= {"mscale": 1.0} if "mscale_all_dim" in scaling else {}
    return {"rope_theta": theta} | scaling


def proportional_rope(keys: Metadata, size: int) -> dict[str, Any]:
    """Gemma 4 rotates only by its first frequencies. The file divides the others by a huge number."""
    factors = _factors(keys, _FREQUENCIES, size) if _FREQUENCIES in keys.tensors else torch.ones(1)
    rotated = int((factors == 1).sum())
    if not (factors[rotated:] > 1e20).all():
        raise keys.invalid("rope.freq_base", f"is scaled by {_FREQUENCIES} in an unknown way")
    theta = keys.get("rope.freq_base", float, 1e4)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": rotated / len(factors)}


def _factors(keys: Metadata, key: str, size: int) -> Tensor:
    if (tensor := keys.tensors[key]).shape != (size // 2,):
        raise keys.invalid("rope.dimension_count", f"is {size}, and {key} has the shape {list(tensor.shape)}")
    source = tensor.source()
    return source.read(torch.float32) if source.has_numbers else torch.ones(tensor.shape)


def _llama3(factors: Tensor, theta: float, context: int) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Llama's own settings are used if they give that."""
    factor, original = float(factors.max()), 8192
    turns = original / (2 * math.pi) * theta ** -(torch.arange(len(factors), dtype=torch.float64) / len(factors))
    for high in (4.0, 1.000001):  # Llama 4 has 1, about which transformers would warn
        kept = ((turns - 1) / (high - 1)).clamp(0, 1)
        if torch.allclose(1 / ((1 - kept) / factor + kept), factors.double(), rtol=1e-5):
            return _LLAMA3 | {"factor": factor, "high_freq_factor": high}
    return _long_rope(factors, factors, context, context, 1.0)


def _long_rope(short: Tensor, long: Tensor, original: int, context: int, attention: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": attention,
    }
