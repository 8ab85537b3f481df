"""Undoes what llama.cpp's converter did to a tensor, so that it is again the one that transformers' model has."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Model
from shardwise.formats.gguf.architectures import Variant
from shardwise.formats.gguf.orders import OF_COLUMNS
from shardwise.formats.gguf.source import GgufTensor, PermutedColumns
from shardwise.weights.experts import Concatenated, Reordered, Stacked, concatenated_experts, interleaved_experts
from shardwise.weights.sources import Computed, Declared, TensorSource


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
        count = tensors[0].shape[1] if role in OF_COLUMNS else sum(each.stored.length for each in tensors)
        order = self._variant.order[role](self._config, count) if role in self._variant.order else None
        if tensors[1:]:  # they may differ in type, and then their rows cannot be mixed while they are packed
            joined = Concatenated([each.source() for each in tensors])
            return joined if order is None else Reordered(joined, order)
        if order is not None and role in OF_COLUMNS:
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
