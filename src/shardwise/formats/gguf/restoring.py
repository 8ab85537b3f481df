"""Undoes what llama.cpp's converter did to a tensor, so that it is again the one that transformers' model has."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise.compat import Config, Model
from shardwise.formats.gguf.source import GgufTensor, PermutedColumns
from shardwise.weights.experts import Stacked, concatenated_experts, interleaved_experts
from shardwise.weights.sources import Computed, Declared, TensorSource

_PAIRED_ROPE = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
_SHIFTED_NORMS = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")


class Restorer:
    def __init__(self, model: Model, architecture: str) -> None:
        self._model, self._architecture = model, architecture
        self._shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    def stored_shape(self, name: str, parts: int) -> tuple[int, ...]:
        """Of each of the file's tensors for this one. Experts' gate and up projections are two `parts`."""
        shape = self._shapes[name]
        shape = (*shape[:-2], shape[-1], shape[-2]) if self._is_flipped(name) else shape
        return (shape[0], shape[1] // parts, *shape[2:]) if parts > 1 else shape

    def source(self, name: str, stored: list[GgufTensor]) -> TensorSource:
        shape = self.stored_shape(name, len(stored))
        if ".experts." in name and len(shape) == 3:
            source = self._experts(stored, *shape[:2])
        elif len(stored) == 2:  # gpt-oss's biases for the gate and up projections alternate
            source = _computed(
                lambda *both: torch.stack(both, -1), [each.source() for each in stored], self._shapes[name]
            )
        else:
            source = self._own_numbers(name, self._in_order(name, stored[0]), shape)
        return source.transposed() if self._is_flipped(name) else source

    def _is_flipped(self, name: str) -> bool:
        """GGUF's matrices are [out, in], and those of GPT-2 and of gpt-oss's experts are [in, out]."""
        if self._architecture == "gpt-oss":
            return name.endswith("_proj")
        return name.endswith(".weight") and isinstance(self._model.get_submodule(name.rpartition(".")[0]), Conv1D)

    def _experts(self, stored: list[GgufTensor], count: int, rows: int) -> TensorSource:
        stacks = [Stacked([each.part(at * rows, (at + 1) * rows).source() for at in range(count)]) for each in stored]
        if len(stacks) == 1:
            return stacks[0]
        joined = concatenated_experts(stacks)
        return interleaved_experts(joined) if self._architecture == "gpt-oss" else joined

    def _in_order(self, name: str, stored: GgufTensor) -> TensorSource:
        config, module, count = self._model.config, name.split(".")[-2], stored.stored.length
        order = None
        if self._architecture in _PAIRED_ROPE and module in ("q_proj", "k_proj"):
            # The file has each rotated pair side by side, and the model has it in the two halves of a head.
            order = torch.arange(count).view(-1, config.head_dim // 2, 2).mT.flatten()
        elif self._architecture == "gptneox" and module == "query_key_value":
            # The file has all queries, all keys and all values, and the model has the three of each head together.
            order = torch.arange(count).view(3, config.num_attention_heads, -1).transpose(0, 1).flatten()
        elif ".linear_attn." in name and config.linear_num_value_heads > config.linear_num_key_heads:
            if module == "out_proj":
                return PermutedColumns(stored.source(), _grouped(config, stored.shape[1]))
            if module in ("in_proj_qkv", "conv1d"):
                first = 2 * config.linear_num_key_heads * config.linear_key_head_dim  # the queries and keys
                order = torch.cat([torch.arange(first), first + _grouped(config, count - first)])
            elif module != "norm":
                order = _grouped(config, count)
        return stored.source(order)

    def _own_numbers(self, name: str, source: TensorSource, shape: tuple[int, ...]) -> TensorSource:
        is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        if self._architecture in _SHIFTED_NORMS and is_norm:  # it multiplies by 1 + weight, and the file has that sum
            return _computed(lambda stored: stored - 1, [source], shape)
        if name.endswith(".A_log"):
            return _computed(lambda stored: stored.neg().log(), [source], shape)
        return source if source.shape == shape else _computed(Tensor.contiguous, [source], shape)


def _grouped(config: Config, count: int) -> Tensor:
    """The file deals the value heads out to the key heads in turn, and the model has those of each together."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    return torch.arange(count).view(values // keys, keys, -1).transpose(0, 1).flatten()


def _computed(function: Callable[..., Tensor], sources: list[TensorSource], shape: tuple[int, ...]) -> TensorSource:
    """For small tensors, which are made whole."""
    if not all(each.has_numbers for each in sources):
        return Declared(shape, torch.float32)
    overhead = 2 * sum(each.nbytes for each in sources)
    return Computed(
        shape, torch.float32, lambda: function(*(each.read(torch.float32) for each in sources)).view(shape), overhead
    )
