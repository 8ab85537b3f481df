"""Gives each of a model's tensors its source in a GGUF file, and undoes what llama.cpp's converter did to it."""

import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.gguf.architectures import Variant, architecture_of
from shardwise.formats.gguf.header import Contents
from shardwise.formats.gguf.matrix import gguf_library
from shardwise.formats.gguf.rules import ROPE_TENSORS
from shardwise.formats.gguf.source import GgufTensor, PermutedColumns
from shardwise.weights.experts import Concatenated, Reordered, Stacked, concatenated_experts, interleaved_experts
from shardwise.weights.sources import Computed, Declared, TensorSource

_NEVER_USED = (*ROPE_TENSORS, "dec.blk.0.cross_attn_rel_b.weight")
_KEYS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_BY_ENDING, _FUSED = _KEYS["by_ending"], _KEYS["fused"]
_IN_A_BLOCK = re.compile(r"blk\.(?P<block>\d+)\.(?P<module>\w+)\.")


def model_tensors(model: Model, contents: Contents, variant: Variant) -> dict[str, TensorSource]:
    """By the model's own names. A weight that is tied to another, and so not stored, is left out."""
    state, restorer = model.state_dict(keep_vars=True), _Restorer(model, variant)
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


def _paired(config: Config, count: int) -> Tensor:
    """The file has each rotated pair side by side, and the model has it in the two halves of a head."""
    return torch.arange(count).view(-1, config.head_dim // 2, 2).mT.flatten()


def _by_head(config: Config, count: int) -> Tensor:
    """The file has all queries, all keys and all values, and the model has the three of each head together."""
    return torch.arange(count).view(3, config.num_attention_heads, -1).transpose(0, 1).flatten()


def _by_key_head(config: Config, count: int) -> Tensor:
    """The file has all queries, keys, values and gates, and the model has the four of each key head together."""
    heads, keys = config.linear_num_key_heads, config.linear_num_key_heads * config.linear_key_head_dim
    parts = torch.arange(count).split([keys, keys, count // 2 - keys, count // 2 - keys])
    return torch.cat([part.view(heads, -1) for part in parts], 1).flatten()


def _dealt(config: Config, count: int) -> Tensor | None:
    """The file deals the value heads out to the key heads in turn, and the model has those of each together."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    return torch.arange(count).view(values // keys, keys, -1).transpose(0, 1).flatten() if values > keys else None


def _values_dealt(config: Config, count: int) -> Tensor | None:
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim  # the queries and keys
    values = _dealt(config, count - first)
    return None if values is None else torch.cat([torch.arange(first), first + values])


ORDERS: dict[str, dict[str, Callable[[Config, int], Tensor | None]]] = {
    "paired": {"attn_q": _paired, "attn_k": _paired},
    "neox": {"attn_qkv": _by_head},
    "qwen3_next": {"attn_qkv": _by_key_head},
    "qwen35": dict.fromkeys(("attn_qkv", "ssm_conv1d"), _values_dealt)
    | dict.fromkeys(("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_out"), _dealt),
}
"""Each function takes the config and a tensor's number of rows. Row `i` of the model is row `order[i]` of the file."""
_OF_COLUMNS = ("ssm_out",)
"""These tensors have their columns reordered, and not their rows."""


class _Restorer:
    """Its methods take one of the model's names, and the file's one or two tensors for it by their keys."""

    def __init__(self, model: Model, variant: Variant) -> None:
        self._model, self._config, self._variant = model, model.config, variant
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    def stored_shapes(self, name: str, keys: Sequence[str]) -> list[tuple[int, ...]]:
        shape, config = self._shapes[name], self._config
        shape = (*shape[:-2], shape[-1], shape[-2]) if self._is_flipped(name) else shape
        if len(keys) == 1:
            return [shape]
        if ".experts." in name:
            return [(shape[0], shape[1] // 2, *shape[2:])] * 2
        if ".kv_b_proj." in name:  # each head's keys are [in, out], and its values [out, in]
            heads, rank = config.num_attention_heads, shape[1]
            return [(heads, rank, config.qk_nope_head_dim), (heads, config.v_head_dim, rank)]
        last = config.linear_num_value_heads * config.linear_value_head_dim if "qkvz" in name else shape[0] // 2
        return [(shape[0] - last, shape[1]), (last, shape[1])]

    def source(self, name: str, stored: dict[str, GgufTensor]) -> TensorSource:
        shapes, tensors = self.stored_shapes(name, list(stored)), list(stored.values())
        stacks = (_stack(each, *shape[:2]) for each, shape in zip(tensors, shapes, strict=True))
        source: TensorSource
        if ".experts." in name and len(shapes[0]) == 3:
            source = concatenated_experts(list(stacks)) if tensors[1:] else next(stacks)
            if tensors[1:] and self._config.model_type == "gpt_oss":
                source = interleaved_experts(source)
        elif ".experts." in name and tensors[1:]:  # gpt-oss's biases for the gate and up projections alternate
            biases = [each.source() for each in tensors]
            source = _computed(lambda *both: torch.stack(both, -1), biases, self._shapes[name])
        elif len(shapes[0]) == 3 and tensors[1:]:
            heads = zip(next(stacks).transposed().inner, next(stacks).inner, strict=True)
            source = Concatenated([matrix for head in heads for matrix in head])
        else:
            source = self._own_numbers(name, self._in_order(next(iter(stored)), tensors))
        return source.transposed() if self._is_flipped(name) else source

    def _is_flipped(self, name: str) -> bool:
        """GGUF's matrices are [out, in], and those of GPT-2 and of some families' experts are [in, out]."""
        path, _, own = name.rpartition(".")
        module = self._model.get_submodule(path)
        return compat.expert_stacks(module).get(own, own == "weight" and isinstance(module, Conv1D))

    def _in_order(self, key: str, tensors: list[GgufTensor]) -> TensorSource:
        role = key.split(".")[2] if key.startswith("blk.") else ""
        count = tensors[0].shape[1] if role in _OF_COLUMNS else sum(each.stored.length for each in tensors)
        orders = ORDERS[self._variant.order] if self._variant.order else {}
        order = orders[role](self._config, count) if role in orders else None
        if tensors[1:]:  # they may differ in type, and then their rows cannot be mixed while they are packed
            joined = Concatenated([each.source() for each in tensors])
            return joined if order is None else Reordered(joined, order)
        if order is not None and role in _OF_COLUMNS:
            return PermutedColumns(tensors[0].source(), order)
        return tensors[0].source(order)

    def _own_numbers(self, name: str, source: TensorSource) -> TensorSource:
        shape = self._shapes[name][::-1] if self._is_flipped(name) else self._shapes[name]
        if self._variant.shifts_norms and name.endswith("norm.weight") and ".linear_attn." not in name:
            return _computed(lambda stored: stored - 1, [source], shape)
        if name.endswith(".A_log"):
            return _computed(lambda stored: stored.neg().log(), [source], shape)
        return source if source.shape == shape else _computed(Tensor.contiguous, [source], shape)


def _stack(tensor: GgufTensor, count: int, rows: int) -> Stacked:
    return Stacked([tensor.part(at * rows, (at + 1) * rows).source() for at in range(count)])


def _computed(function: Callable[..., Tensor], sources: list[TensorSource], shape: tuple[int, ...]) -> TensorSource:
    """For small tensors, which are made whole."""
    if not all(each.has_numbers for each in sources):
        return Declared(shape, torch.float32)
    overhead = 2 * sum(each.nbytes for each in sources)
    return Computed(
        shape, torch.float32, lambda: function(*(each.read(torch.float32) for each in sources)).view(shape), overhead
    )
