"""Applies a `quantization_config`: joins each matrix's stored parts, or without files, tells how it would be stored."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.bitsandbytes.source import Bitsandbytes
from shardwise.formats.compressed_tensors import CompressedTensors
from shardwise.formats.eight_bits import Fp8
from shardwise.formats.fp4 import Mxfp4Experts
from shardwise.formats.integers.methods import Awq, Gptq
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported
from shardwise.formats.modelopt import Modelopt
from shardwise.weights.experts import Concatenated, Stacked
from shardwise.weights.sources import TensorSource

_METHODS: dict[str, Callable[[Settings], Method]] = {
    "bitsandbytes": Bitsandbytes,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp8": Fp8,
    "mxfp4": Mxfp4Experts,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), Modelopt),
}
_KEYS = ("quantization_config", "compression_config")
_BAD_SETTINGS = (AttributeError, LookupError, TypeError, ValueError, re.error)
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# What rounding the activations or the KV cache would need.
_NOT_FOR_WEIGHTS = re.compile(
    r"[._]((input|output|[qkv]|kv|prob)_(global_scale|scale|scale_ub|zero_point)|activation_scale|qscale_act)$"
)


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
            raise _unsupported(label, "an unknown format (its config names no quant_method)")
        name = str(getattr(name, "value", name)).lower()
        if name not in _METHODS:
            raise _unsupported(label, name.upper())
        return _METHODS[name]({**entry, "quant_method": name})
    except Unsupported as error:
        raise _unsupported(label, f"{str(name).upper()} with {error}") from error
    except _BAD_SETTINGS as error:
        raise _invalid(label, error) from error


def _unsupported(label: str, what: str) -> ShardwiseError:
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


def joined(stored: Mapping[str, TensorSource], label: str, method: Method | None = None) -> Tensors:
    """With one source for each quantised matrix, under its weight's key. bitsandbytes' keys need no config."""
    stored = {_WRAPPERS.sub("", key): source for key, source in stored.items()}
    method, tensors = method or Bitsandbytes({}), dict(stored)
    for key, source in stored.items():
        if key not in tensors or (weight_key := method.weight_key(key, source)) is None:
            continue
        try:
            tensors[weight_key] = method.read(weight_key, tensors)
        except Unsupported as error:
            raise _unsupported(label, f"{method.name} with {error}") from error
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
    if method is None:
        return tensors
    modules = (_WRAPPERS.sub("", key).removesuffix(".qweight") for key in stored if key.endswith(".qweight"))
    biases = tensors.keys() & {f"{module}.bias" for module in modules}
    names, _ = compat.translate_keys(model, [*biases, *filter(_NOT_FOR_WEIGHTS.search, tensors)])
    state = model.state_dict()
    for key, name in names.items():
        if name not in state and not (key in biases and tensors[key].read().any()):
            del tensors[key]
    return tensors


def declared_quantised(model: Model, sources: Mapping[str, TensorSource], label: str, method: Method) -> Tensors:
    """Those of a config's declared tensors that it says are quantised, with their true sizes."""
    uses = Counter(sources.values())
    matrices = {name: source for name, source in sources.items() if len(source.shape) > 1 and uses[source] == 1}
    try:
        return {name: _declared(model, name, each, method) or each for name, each in matrices.items()}
    except _BAD_SETTINGS as error:
        raise _invalid(label, error) from error


def _declared(model: Model, name: str, source: TensorSource, method: Method) -> TensorSource | None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in (stacks := compat.expert_stacks(module)):
        # As most are published, each expert has its own keys, and its gate and up projections are apart.
        (experts, rows, columns), flipped = source.shape, stacks[attribute]
        parts = 2 if attribute == "gate_up_proj" and not flipped else 1
        paths = [f"{path}.0.{attribute.replace('gate_up', 'gate')}", name, path]
        matrix = _matrix(method, paths, "experts", (rows // parts, columns), flipped=flipped)
        return matrix and Stacked([Concatenated([matrix] * parts) if parts > 1 else matrix] * experts)
    if not isinstance(module, nn.Linear | Conv1D | nn.Embedding) or compat.stays_wide(model, name):
        return None
    kind = "embedding" if isinstance(module, nn.Embedding) else "linear"
    kind = "head" if module is model.get_output_embeddings() else kind
    return _matrix(method, [path], kind, source.shape, flipped=isinstance(module, Conv1D))


def _matrix(method: Method, paths: list[str], kind: str, shape: Sequence[int], *, flipped: bool) -> TensorSource | None:
    # A wrapper's config may have been written when its language model had another place.
    places = ("model.language_model.", "model.", "language_model.model.")
    names = dict.fromkeys(path.replace(places[0], place) for place in places for path in paths)
    matrix = method.declared(Layer(tuple(names), kind, (shape[1], shape[0]) if flipped else (shape[0], shape[1])))
    return matrix.transposed() if matrix and flipped else matrix
