"""Joins the several tensors under which a checkpoint stores each quantised matrix into one source."""

import re
from collections.abc import Mapping

from shardwise import compat
from shardwise.compat import Model
from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.bitsandbytes.keys import Bitsandbytes
from shardwise.formats.method import Method, Tensors, Unsupported
from shardwise.formats.quantisation_config import unsupported
from shardwise.weights.sources import TensorSource

# What rounding the activations or the KV cache would need.
_NOT_FOR_WEIGHTS = re.compile(
    r"[._]((input|output|[qkv]|kv|prob)_(global_scale|scale|scale_ub|zero_point)|activation_scale|qscale_act)$"
)


def joined(stored: Mapping[str, TensorSource], label: str, method: Method | None = None) -> Tensors:
    """With one source for each quantised matrix, under its weight's key. bitsandbytes' keys need no config."""
    method, tensors = method or Bitsandbytes({}), dict(stored)
    for key, source in stored.items():
        if key not in tensors or (weight_key := method.weight_key(key, source)) is None:
            continue
        try:
            tensors[weight_key] = method.read(weight_key, tensors)
        except Unsupported as error:
            raise unsupported(label, f"{method.name} with {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise ShardwiseError(
                f"{label} has a quantised weight that cannot be read as {method.name}, at {key}: {cause}.\n"
                "Fetch the checkpoint again with its own config.json, or quantise the original with --load-in-4bit."
            ) from error
    return tensors


def weights_alone(model: Model, stored: Mapping[str, TensorSource], label: str, method: Method | None) -> Tensors:
    """Joined, and without what the quantiser added: scales of activations, and GPTQ's biases of zeros."""
    tensors = joined(stored, label, method)
    for key, source in tensors.items():
        if source.dtype.is_floating_point and source.dtype.itemsize == 1 and not _NOT_FOR_WEIGHTS.search(key):
            raise ShardwiseError(
                f"{label} stores {key} in FP8, and its config.json has no quantization_config that describes it.\n"
                "Use the config.json that it was saved with, or the model's float32, float16 or bfloat16 checkpoint."
            )
    if method is None:
        return tensors
    biases = {key for key in tensors if key.endswith(".bias") and key.removesuffix("bias") + "qweight" in stored}
    names, _ = compat.translate_keys(model, [*biases, *filter(_NOT_FOR_WEIGHTS.search, tensors)])
    state = model.state_dict()
    for key, name in names.items():
        if name not in state and not (key in biases and tensors[key].read().any()):
            del tensors[key]
    return tensors
