"""Gives each of a model's tensors its source in a GGUF file, and undoes what llama.cpp's converter did to it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise.errors import ShardwiseError, some_of
from shardwise.files.gguf.contents import Contents, GgufTensor
from shardwise.hf_internals import Model
from shardwise.model.gguf.rope import ROPE_TENSORS
from shardwise.weights.experts import Stacked, concatenated_experts, interleaved_experts
from shardwise.weights.gguf import GgufRows, gguf_library
from shardwise.weights.sources import Computed, Declared, TensorSource

_PAIRED_ROPE = ("llama", "granite", "granitemoe", "smollm3")
_SHIFTED_NORMS = ("gemma", "gemma2", "gemma3")
_NEVER_USED = (*ROPE_TENSORS, "dec.blk.0.cross_attn_rel_b.weight")
# The endings of the names that gguf's own table lacks, and their keys inside a block.
_BY_ENDING = {
    ".experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    ".experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    ".experts.down_proj": ("ffn_down_exps.weight",),
    ".experts.down_proj_bias": ("ffn_down_exps.bias",),
    ".block_sparse_moe.router.weight": ("ffn_gate_inp.weight",),
    ".self_attn.sinks": ("attn_sinks.weight",),
}
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"


def model_tensors(model: Model, contents: Contents, architecture: str) -> dict[str, TensorSource]:
    """By the model's own names. A weight that is tied to another, and so not stored, is left out."""
    state = model.state_dict(keep_vars=True)
    keys = dict(_keys(model, contents, architecture))
    found = {name: each for name, each in keys.items() if all(key in contents.tensors for key in each)}
    at_hand = {id(state[name]) for name in found}
    if missing := [name for name in state if id(state[name]) not in at_hand]:
        absent = (key for name in missing for key in keys.get(name, [name]) if key not in contents.tensors)
        raise _mismatch(contents, f"lacks {some_of(absent)}, which {type(model).__name__} needs")
    used = {key for each in found.values() for key in each}
    if extra := [key for key in contents.tensors if key not in used and key not in _NEVER_USED]:
        raise _mismatch(contents, f"holds {some_of(extra)}, for which {type(model).__name__} has no place")
    sources, restorer = {}, _Restorer(model, architecture)
    for name, each in found.items():
        stored = [contents.tensors[key] for key in each]
        shape = restorer.stored_shape(name, tuple(state[name].shape), len(each))
        for key, tensor in zip(each, stored, strict=True):
            if tensor.shape != shape:
                raise _mismatch(contents, f"stores {key} as {list(tensor.shape)}, and its metadata says {list(shape)}")
        sources[name] = restorer.source(name, stored)
    return sources


def _mismatch(contents: Contents, how: str) -> ShardwiseError:
    return ShardwiseError(
        f"{contents.name} {how}.\nIt is damaged, or a variant that cannot be read. "
        "Download a recent conversion, or use the checkpoint that it was made from."
    )


def _keys(model: Model, contents: Contents, architecture: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The file's key for each of the model's names. Experts' gate and up projections have two."""
    gguf, config = gguf_library(), model.config
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(known, max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0)))
    for name in model.state_dict():
        if ending := next(filter(name.endswith, _BY_ENDING), None):
            block = f"blk.{name.split('.')[2]}."
            is_fused = ending.endswith("gate_up_proj") and block + _FUSED_EXPERTS in contents.tensors
            yield name, tuple(block + key for key in ([_FUSED_EXPERTS] if is_fused else _BY_ENDING[ending]))
        elif key := table.get_name(name, try_suffixes=(".weight", ".bias")):
            yield name, (key,)


class _Restorer:
    def __init__(self, model: Model, architecture: str) -> None:
        self._model, self._architecture = model, architecture

    def _is_flipped(self, name: str) -> bool:
        """GGUF's matrices are [out, in], and those of GPT-2 and of gpt-oss's experts are [in, out]."""
        if self._architecture == "gpt-oss":
            return name.endswith("_proj")
        return name.endswith(".weight") and isinstance(self._model.get_submodule(name.rpartition(".")[0]), Conv1D)

    def stored_shape(self, name: str, shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
        shape = (*shape[:-2], shape[-1], shape[-2]) if self._is_flipped(name) else shape
        return (shape[0], shape[1] // parts, *shape[2:]) if parts > 1 else shape

    def source(self, name: str, stored: list[GgufTensor]) -> TensorSource:
        source = self._experts(stored) if len(stored[0].shape) == 3 else self._plain(name, stored)
        return source.transposed() if self._is_flipped(name) else source

    def _experts(self, stored: list[GgufTensor]) -> TensorSource:
        stacks = [
            Stacked([each.rows.part(at * rows, (at + 1) * rows).source() for at in range(count)])
            for each in stored
            for count, rows, _ in [each.shape]
        ]
        if len(stacks) == 1:
            return stacks[0]
        joined = concatenated_experts(stacks)
        return interleaved_experts(joined) if self._architecture == "gpt-oss" else joined

    def _plain(self, name: str, stored: list[GgufTensor]) -> TensorSource:
        sources = [self._in_order(name, each.rows).source() for each in stored]
        if len(sources) == 2:  # gpt-oss's biases for the gate and up projections alternate
            return _computed(_alternating, sources, (sources[0].length, 2 * sources[0].shape[1]))
        if self._architecture in _SHIFTED_NORMS and name.endswith("norm.weight"):
            return _computed(_less_one, sources, sources[0].shape)
        return sources[0]

    def _in_order(self, name: str, rows: GgufRows) -> GgufRows:
        config, module, count = self._model.config, name.split(".")[-2], rows.stored.length
        if self._architecture in _PAIRED_ROPE and module in ("q_proj", "k_proj"):
            # The file has each rotated pair side by side, and the model has it in the two halves of a head.
            return rows.permuted(torch.arange(count).view(-1, config.head_dim // 2, 2).mT.flatten())
        if self._architecture == "gptneox" and module == "query_key_value":
            # The file has all queries, all keys and all values, and the model has the three of each head together.
            return rows.permuted(torch.arange(count).view(3, config.num_attention_heads, -1).transpose(0, 1).flatten())
        return rows


def _alternating(sources: list[TensorSource]) -> Tensor:
    return torch.stack([each.read(torch.float32) for each in sources], -1).flatten(-2)


def _less_one(sources: list[TensorSource]) -> Tensor:
    """Gemma's norms multiply by one plus their weight, and the file holds that sum."""
    return sources[0].read(torch.float32) - 1


def _computed(
    function: Callable[[list[TensorSource]], Tensor], sources: list[TensorSource], shape: tuple[int, ...]
) -> TensorSource:
    if not all(each.has_numbers for each in sources):
        return Declared(shape, torch.float32)
    return Computed(shape, torch.float32, partial(function, sources), 2 * sum(each.nbytes for each in sources))
