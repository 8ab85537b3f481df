"""Reads the `quantization_config` of a config.json, and tells from it alone how a model's matrices are stored."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.bitsandbytes.keys import Bitsandbytes
from shardwise.formats.compressed_tensors import CompressedTensors
from shardwise.formats.eight_bits.fp8 import Fp8
from shardwise.formats.fp4.mxfp4 import Mxfp4
from shardwise.formats.integers.awq import Awq
from shardwise.formats.integers.gptq import Gptq
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported
from shardwise.formats.modelopt import Modelopt
from shardwise.weights.experts import Concatenated, Stacked
from shardwise.weights.sources import TensorSource

_METHODS: dict[str, Callable[[Settings], Method]] = {
    "bitsandbytes": Bitsandbytes,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), Modelopt),
}
_KEYS = ("quantization_config", "compression_config")
_BAD_SETTINGS = (AttributeError, LookupError, TypeError, ValueError, re.error)


def method_in(settings: Settings, label: str, read: Callable[[str], Settings | None] = lambda _: None) -> Method | None:
    """`settings` is a whole config.json, and `read` gives a JSON file beside it. None if it has no quantisation."""
    text = settings.get("text_config")
    holders = [settings, text] if isinstance(text, Mapping) else [settings]
    entry = next((holder[key] for holder in holders for key in _KEYS if holder.get(key)), None)
    if (entry := entry or (read("hf_quant_config.json") or {}).get("quantization")) is None:
        return None
    try:
        # Early bitsandbytes checkpoints name no method. Neither do MLX's, which have other keys.
        name = entry.get("quant_method") or ("bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & {*entry} else None)
        if name is None and "quant_algo" in entry:
            name = "modelopt"
        if name is None:
            raise unsupported(label, "an unknown format (its config names no quant_method)")
        name = str(getattr(name, "value", name)).lower()
        if name not in _METHODS:
            raise unsupported(label, name.upper())
        return _METHODS[name]({**entry, "quant_method": name})
    except Unsupported as error:
        raise unsupported(label, f"{str(name).upper()} with {error}") from error
    except _BAD_SETTINGS as error:
        raise _invalid(label, error) from error


def unsupported(label: str, what: str) -> ShardwiseError:
    return ShardwiseError(
        f"{label} is quantised in {what}, which cannot be read.\n"
        "Use its FP8, MXFP4, compressed-tensors, GPTQ, AWQ or GGUF release, or the original with --load-in-4bit."
    )


def _invalid(label: str, error: Exception) -> ShardwiseError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
    return ShardwiseError(
        f"The quantization_config of {label} is not valid: {cause}.\nUse the config.json that it was saved with."
    )


def drop_quantisation(config: Config) -> None:
    """Each source knows its own quantisation, so the model is built as a plain one."""
    for part in (config, getattr(config, "text_config", None) or config):
        for key in _KEYS:
            compat.detach(part, key)


def not_applied(method: Method | None) -> str | None:
    """What the checkpoint quantises besides its weights."""
    if method is None:
        return None
    return " and ".join(["activations"] * method.rounds_activations + ["KV cache"] * method.rounds_cache) or None


def declared_quantised(model: Model, sources: Mapping[str, TensorSource], label: str, method: Method | None) -> Tensors:
    """Those of a config's declared tensors that it says are quantised, with their true sizes."""
    changed: dict[TensorSource, TensorSource] = {}
    if method is not None:
        head, uses = model.get_output_embeddings(), Counter(sources.values())
        try:
            for name, source in sources.items():
                if len(source.shape) > 1 and uses[source] == 1:
                    changed[source] = _declared(model, head, name, source, method) or source
        except _BAD_SETTINGS as error:
            raise _invalid(label, error) from error
    return {name: changed.get(source, source) for name, source in sources.items()}


def _declared(model: Model, head: nn.Module, name: str, source: TensorSource, method: Method) -> TensorSource | None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in (stacks := compat.expert_stacks(module)):
        return _declared_experts(path, attribute, source.shape, method, flipped=stacks[attribute])
    if not isinstance(module, nn.Linear | Conv1D | nn.Embedding) or compat.stays_wide(model, name):
        return None
    kind = "head" if module is head else "embedding" if isinstance(module, nn.Embedding) else "linear"
    return _matrix(method, [path], kind, source.shape, flipped=isinstance(module, Conv1D))


def _declared_experts(
    path: str, stack: str, shape: Sequence[int], method: Method, *, flipped: bool
) -> TensorSource | None:
    """As most are published: each expert has its own keys, and its gate and up projections are apart."""
    parts = 2 if stack == "gate_up_proj" and not flipped else 1
    paths = [f"{path}.0.{stack.replace('gate_up', 'gate')}", f"{path}.{stack}", path]
    matrix = _matrix(method, paths, "experts", (shape[1] // parts, shape[2]), flipped=flipped)
    return matrix and Stacked([Concatenated([matrix] * parts) if parts > 1 else matrix] * shape[0])


def _matrix(method: Method, paths: list[str], kind: str, shape: Sequence[int], *, flipped: bool) -> TensorSource | None:
    # A wrapper's config may have been written when its language model had another place.
    places = ("model.language_model.", "model.", "language_model.model.")
    names = dict.fromkeys(path.replace(places[0], place) for place in places for path in paths)
    matrix = method.declared(Layer(tuple(names), kind, (shape[1], shape[0]) if flipped else (shape[0], shape[1])))
    return matrix.transposed() if matrix and flipped else matrix
