"""Gives each of a model's tensors its source in a GGUF file."""

import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.gguf.architectures import Variant, architecture_of
from shardwise.formats.gguf.header import Contents
from shardwise.formats.gguf.matrix import gguf_library
from shardwise.formats.gguf.restoring import Restorer
from shardwise.formats.gguf.rules import ROPE_TENSORS
from shardwise.formats.gguf.source import GgufTensor
from shardwise.weights.sources import TensorSource

_NEVER_USED = (*ROPE_TENSORS, "dec.blk.0.cross_attn_rel_b.weight")
_KEYS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_BY_ENDING, _FUSED = _KEYS["by_ending"], _KEYS["fused"]
_IN_A_BLOCK = re.compile(r"blk\.(?P<block>\d+)\.(?P<module>\w+)\.")


def model_tensors(model: Model, contents: Contents, variant: Variant) -> dict[str, TensorSource]:
    """By the model's own names. A weight that is tied to another, and so not stored, is left out."""
    state, restorer = model.state_dict(keep_vars=True), Restorer(model, variant)
    architecture = architecture_of(contents)
    keys = dict(_keys(model, contents, architecture))
    shapes = dict(
        pair for name, own in keys.items() for pair in zip(own, restorer.stored_shapes(name, own), strict=True)
    )
    tensors = dict(_unfused(contents.tensors, shapes))
    found = {name: each for name, each in keys.items() if all(key in tensors for key in each)}
    at_hand = {id(state[name]) for name in found}
    if missing := [name for name in state if id(state[name]) not in at_hand]:
        absent = (key for name in missing for key in keys.get(name, [name]) if key not in tensors)
        raise _mismatch(contents, f"lacks {some_of(absent)}, which {type(model).__name__} needs")
    drafting = contents.metadata.get(f"{architecture}.nextn_predict_layers", 0)
    if extra := [key for key in tensors if key not in shapes and not _is_spare(key, model.config, drafting)]:
        raise _mismatch(contents, f"holds {some_of(extra)}, for which {type(model).__name__} has no place")
    for key in filter(shapes.__contains__, tensors):
        if not _fits(stored := tensors[key].shape, shapes[key]):
            raise _mismatch(contents, f"stores {key} as {list(stored)}, and its metadata says {list(shapes[key])}")
    return {name: restorer.source(name, {key: tensors[key] for key in each}) for name, each in found.items()}


def _fits(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """The converter and the quantiser drop dimensions of 1, and Mamba's norm has a row for each group."""
    stored = (math.prod(stored),) if len(wanted) == 1 else stored
    return [size for size in stored if size != 1] == [size for size in wanted if size != 1]


def _is_spare(key: str, config: Config, drafting: object) -> bool:
    """Tensors that transformers leaves out too: blocks that only draft, and keys and values that are never cached."""
    if not (match := _IN_A_BLOCK.match(key)):
        return key in _NEVER_USED
    from_the_end = config.num_hidden_layers - int(match["block"])
    if from_the_end <= 0:
        return bool(drafting)
    reuses_a_cache = from_the_end <= getattr(config, "num_kv_shared_layers", 0)
    is_a_copy = match["module"] in ("attn_k_b", "attn_v_b")  # some files have attn_kv_b and its halves too
    return is_a_copy or (reuses_a_cache and match["module"] in ("attn_k", "attn_k_norm", "attn_v"))


def _unfused(
    tensors: Mapping[str, GgufTensor], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[str, GgufTensor]]:
    for key, tensor in tensors.items():
        match = None if key in shapes else _IN_A_BLOCK.match(key)
        parts = [key.replace(match["module"], part) for part in _FUSED.get(match["module"], ())] if match else []
        lengths = {part: shapes[part][0] for part in parts if part in shapes}
        if sum(lengths.values()) != tensor.shape[0]:
            yield key, tensor
            continue
        start = 0
        for part, length in lengths.items():
            yield part, tensor.part(start, start + length)
            start += length


def _mismatch(contents: Contents, how: str) -> ShardwiseError:
    return ShardwiseError(
        f"{contents.name} {how}.\nIt is damaged, or a variant that cannot be read. "
        "Download a recent conversion, or use the checkpoint that it was made from."
    )


def _keys(model: Model, contents: Contents, architecture: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The file's key for each of the model's names. A few have two."""
    gguf, config = gguf_library(), model.config
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(known, max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0)))
    prefix = "backbone." if config.model_type == "nemotron_h" else "model."  # the table has its published names
    for name in model.state_dict():
        if ending := next(filter(name.endswith, _BY_ENDING), None):
            ways = [tuple(f"blk.{name.split('.')[2]}.{key}" for key in way) for way in _BY_ENDING[ending]]
            yield name, next((way for way in reversed(ways) if way[0] in contents.tensors), ways[0])
        elif key := table.get_name(name.replace("model.", prefix, 1), try_suffixes=(".weight", ".bias")):
            yield name, (key,)
        elif name == "lm_head.weight":
            yield name, ("output.weight",)
