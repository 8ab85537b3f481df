"""Undoes what llama.cpp's converter did to a tensor, so that it is again the one that transformers' model has."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.formats.gguf.architectures import Variant
from shardwise.formats.gguf.source import GgufTensor, PermutedColumns
from shardwise.weights.experts import Concatenated, Reordered, Stacked, concatenated_experts, interleaved_experts
from shardwise.weights.sources import Computed, Declared, TensorSource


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


class Restorer:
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
            source = _computed(
                lambda *both: torch.stack(both, -1), [each.source() for each in tensors], self._shapes[name]
            )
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
