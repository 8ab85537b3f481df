"""Gives a model's tensors their sources in a GGUF file, undoing how llama.cpp arranges them, and the reverse."""

import math
import re
import tomllib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import some_of
from shardwise.formats.gguf.architectures import Variant
from shardwise.formats.gguf.header import Contents
from shardwise.formats.gguf.matrix import gguf_library
from shardwise.formats.gguf.metadata import damaged
from shardwise.formats.gguf.rules import ROPE_TENSORS, head_dim
from shardwise.formats.gguf.source import GgufTensor, PermutedColumns
from shardwise.weights import experts
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Concatenated, Permuted, Reordered, Stacked
from shardwise.weights.sources import Computed, Declared, TensorSource

_NEVER_USED = (*ROPE_TENSORS, "dec.blk.0.cross_attn_rel_b.weight")
_KEYS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_BY_ENDING, _FUSED = _KEYS["by_ending"], _KEYS["fused"]
_IN_A_BLOCK = re.compile(r"blk\.(?P<block>\d+)\.(?P<module>\w+)\.")


def model_tensors(model: Model, contents: Contents, variant: Variant) -> dict[str, TensorSource]:
    """By the model's own names. A weight that is tied to another, and so not stored, is left out."""
    state, arrangement = model.state_dict(keep_vars=True), _Arrangement(model, variant)
    architecture = contents.metadata["general.architecture"]
    keys, shapes = dict(_keys(model, architecture, contents.tensors)), dict[str, tuple[int, ...]]()
    for name, own in keys.items():
        shapes.update(zip(own, arrangement.stored_shapes(name, own), strict=True))
    tensors = dict(_unfused(contents.tensors, shapes))
    found = {name: each for name, each in keys.items() if all(key in tensors for key in each)}
    at_hand = {id(state[name]) for name in found}
    if missing := [name for name in state if id(state[name]) not in at_hand]:
        absent = (key for name in missing for key in keys.get(name, [name]) if key not in tensors)
        raise damaged(contents.name, f"it lacks {some_of(absent)}, which {type(model).__name__} needs")
    drafting = contents.metadata.get(f"{architecture}.nextn_predict_layers", 0)
    if extra := [key for key in tensors if key not in shapes and not _is_spare(key, model.config, drafting)]:
        raise damaged(contents.name, f"it holds {some_of(extra)}, for which {type(model).__name__} has no place")
    for key in filter(shapes.__contains__, tensors):
        if not _fits(stored := tensors[key].shape, shapes[key]):
            raise damaged(contents.name, f"it stores {key} as {list(stored)}, and not as {list(shapes[key])}")
    return {name: arrangement.source(name, {key: tensors[key] for key in each}) for name, each in found.items()}


def file_tensors(model: Model, sources: Mapping[str, TensorSource], variant: Variant) -> dict[str, TensorSource]:
    """Arranges the model's tensors for a file, by its keys and still unread. An adapter's updates stay apart."""
    arrangement, keys = _Arrangement(model, variant), _keys(model, variant.architectures[0], ())
    return {key: source for name, own in keys for key, source in arrangement.stored(name, own, sources[name])}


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


def _keys(model: Model, architecture: str, stored: Container[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The file's key for each of the model's names. A few have two."""
    gguf, config = gguf_library(), model.config
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(known, max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0)))
    prefix = "backbone." if config.model_type == "nemotron_h" else "model."  # the table has its published names
    for name in model.state_dict():
        if ending := next(filter(name.endswith, _BY_ENDING), None):
            ways = [tuple(f"blk.{name.split('.')[2]}.{key}" for key in way) for way in _BY_ENDING[ending]]
            yield name, next((way for way in reversed(ways) if way[0] in stored), ways[0])
        elif key := table.get_name(name.replace("model.", prefix, 1), try_suffixes=(".weight", ".bias")):
            yield name, (key,)
        elif name == "lm_head.weight":
            yield name, ("output.weight",)


def _order(kind: str | None, key: str, config: Config, count: int) -> Tensor | None:
    """Row `i` of the model's `count` rows is row `order[i]` of the file's tensor. None if they have one order."""
    rows, role = torch.arange(count), key.split(".")[2] if key.startswith("blk.") else None
    match kind, role:
        case "paired", "attn_q" | "attn_k":
            # The file has each rotated pair side by side, and the model has it in the two halves of a head.
            return rows.view(-1, head_dim(config) // 2, 2).mT.flatten()
        case "neox", "attn_qkv":
            # The file has all queries, all keys and all values, and the model has the three of each head together.
            return rows.view(3, config.num_attention_heads, -1).transpose(0, 1).flatten()
        case "qwen3_next", "attn_qkv":
            # The file has all queries, keys, values and gates, and the model has the four of each key head together.
            heads, keys = config.linear_num_key_heads, config.linear_num_key_heads * config.linear_key_head_dim
            parts = rows.split([keys, keys, count // 2 - keys, count // 2 - keys])
            return torch.cat([part.view(heads, -1) for part in parts], 1).flatten()
        case "qwen35", _ if role in _KEYS["dealt"] and config.linear_num_value_heads > config.linear_num_key_heads:
            # The file deals the value heads out to the key heads in turn, and the model has those of each together.
            heads = config.linear_num_key_heads
            first = 2 * heads * config.linear_key_head_dim if role in ("attn_qkv", "ssm_conv1d") else 0
            values = rows[first:].view(config.linear_num_value_heads // heads, heads, -1)
            return torch.cat([rows[:first], values.transpose(0, 1).flatten()])
    return None


class _Arrangement:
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
            source = experts.concatenated_experts(list(stacks)) if tensors[1:] else next(stacks)
            if tensors[1:] and self._config.model_type == "gpt_oss":
                source = experts.interleaved_experts(source)
        elif ".experts." in name and tensors[1:]:  # gpt-oss's biases for the gate and up projections alternate
            biases = [each.source() for each in tensors]
            source = _computed(lambda *both: torch.stack(both, -1), biases, self._shapes[name])
        elif len(shapes[0]) == 3 and tensors[1:]:
            heads = zip(next(stacks).transposed().inner, next(stacks).inner, strict=True)
            source = Concatenated([matrix for head in heads for matrix in head])
        else:
            source = self._own_numbers(name, self._in_order(next(iter(stored)), tensors))
        return source.transposed() if self._is_flipped(name) else source

    def stored(self, name: str, keys: Sequence[str], source: TensorSource) -> Iterator[tuple[str, TensorSource]]:
        """Does the reverse of `source`, for the architectures that are exported."""
        source = source.transposed() if self._is_flipped(name) else source
        if keys[1:]:  # each expert's gate and up projections
            for key, rows in zip(keys, torch.arange(source.shape[1]).chunk(2), strict=True):
                yield key, Stacked([_chosen_rows(expert, rows) for expert in experts.experts_of(source)])
        elif (order := _order(self._variant.order, keys[0], self._config, source.length)) is not None:
            yield keys[0], _chosen_rows(source, order.argsort())
        else:
            yield keys[0], _computed(lambda own: own + 1, [source], source.shape) if self._is_shifted(name) else source

    def _is_shifted(self, name: str) -> bool:
        return self._variant.shifts_norms and name.endswith("norm.weight") and ".linear_attn." not in name

    def _is_flipped(self, name: str) -> bool:
        """GGUF's matrices are [out, in], and those of GPT-2 and of some families' experts are [in, out]."""
        path, _, own = name.rpartition(".")
        module = self._model.get_submodule(path)
        return compat.expert_stacks(module).get(own, own == "weight" and isinstance(module, Conv1D))

    def _in_order(self, key: str, tensors: list[GgufTensor]) -> TensorSource:
        of_columns = ".ssm_out." in key  # the others have their rows reordered
        count = tensors[0].shape[1] if of_columns else sum(each.stored.length for each in tensors)
        order = _order(self._variant.order, key, self._config, count)
        if tensors[1:]:  # they may differ in type, and then their rows cannot be mixed while they are packed
            joined = Concatenated([each.source() for each in tensors])
            return joined if order is None else Reordered(joined, order)
        if order is not None and of_columns:
            return PermutedColumns(tensors[0].source(), order)
        return tensors[0].source(order)

    def _own_numbers(self, name: str, source: TensorSource) -> TensorSource:
        shape = self._shapes[name][::-1] if self._is_flipped(name) else self._shapes[name]
        if self._is_shifted(name):
            return _computed(lambda stored: stored - 1, [source], shape)
        if name.endswith(".A_log"):
            return _computed(lambda stored: stored.neg().log(), [source], shape)
        return source if source.shape == shape else _computed(Tensor.contiguous, [source], shape)


def _chosen_rows(source: TensorSource, rows: Tensor) -> TensorSource:
    """`rows` are a run of its rows, or all of them in another order."""
    if isinstance(source, PlusProduct):
        return PlusProduct(_chosen_rows(source.base, rows), source.left[rows], source.right)
    return Permuted(source, rows) if len(rows) == source.length else source.part(int(rows[0]), int(rows[-1]) + 1)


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
