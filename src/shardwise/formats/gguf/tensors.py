"""Gives each of a model's tensors its source in a GGUF file."""

import re
from collections.abc import Iterator, Mapping

from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.gguf.contents import Contents
from shardwise.formats.gguf.restoring import Restorer
from shardwise.formats.gguf.rope import ROPE_TENSORS
from shardwise.formats.gguf.source import GgufTensor, gguf_library
from shardwise.weights.sources import TensorSource

_NEVER_USED = (*ROPE_TENSORS, "dec.blk.0.cross_attn_rel_b.weight")
# The endings of the names that gguf's own table lacks, and their keys inside a block.
_BY_ENDING = {
    ".experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    ".experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    ".experts.down_proj": ("ffn_down_exps.weight",),
    ".experts.down_proj_bias": ("ffn_down_exps.bias",),
    ".block_sparse_moe.router.weight": ("ffn_gate_inp.weight",),
    ".router.scale": ("ffn_gate_inp.scale",),
    ".router.per_expert_scale": ("ffn_down_exps.scale",),
    ".self_attn.sinks": ("attn_sinks.weight",),
    ".linear_attn.dt_bias": ("ssm_dt.bias",),
    ".layer_scalar": ("layer_output_scale.weight",),
}
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"
# The converter may store these one after another, as one tensor.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_A_BLOCK = re.compile(r"blk\.(?P<block>\d+)\.(?P<module>\w+)\.")


def model_tensors(model: Model, contents: Contents, architecture: str) -> dict[str, TensorSource]:
    """By the model's own names. A weight that is tied to another, and so not stored, is left out."""
    state, restorer = model.state_dict(keep_vars=True), Restorer(model, architecture)
    keys = dict(_keys(model, contents, architecture))
    shapes = {key: restorer.stored_shape(name, len(each)) for name, each in keys.items() for key in each}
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
        if _squeezed(stored := tensors[key].shape) != _squeezed(shapes[key]):
            raise _mismatch(contents, f"stores {key} as {list(stored)}, and its metadata says {list(shapes[key])}")
    return {name: restorer.source(name, [tensors[key] for key in each]) for name, each in found.items()}


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """The converter and the quantiser drop dimensions of 1."""
    return [size for size in shape if size != 1]


def _is_spare(key: str, config: Config, drafting: object) -> bool:
    """Tensors that transformers leaves out too: blocks that only draft, and keys and values that are never cached."""
    if not (match := _IN_A_BLOCK.match(key)):
        return key in _NEVER_USED
    from_the_end = config.num_hidden_layers - int(match["block"])
    if from_the_end <= 0:
        return bool(drafting)
    reuses_a_cache = from_the_end <= getattr(config, "num_kv_shared_layers", 0)
    return reuses_a_cache and match["module"] in ("attn_k", "attn_k_norm", "attn_v")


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
