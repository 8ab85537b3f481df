"""A model of the same architecture and settings, small enough to run in milliseconds."""

import copy
import re

import torch
from torch import nn

from shardwise import hf_internals
from shardwise.hf_internals import Config, Model
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure

TOKENS = list(range(5, 28))
_MOST_PARAMETERS = 4_000_000
_HEAD_SIZE = 16
_SIZES = [
    (re.compile(pattern), size)
    for pattern, size in {
        r"hidden_size|d_model|n_embd|word_embed_proj_dim": 4 * _HEAD_SIZE,
        r"head_dim|d_kv": _HEAD_SIZE,
        r"rotary_dim": _HEAD_SIZE // 2,
        r"(num|encoder|decoder)_attention_heads|num_heads|n_heads?": 4,
        r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|d_ff|n_inner": 32,
        r"(decoder_)?vocab_size": 32,
        r"sliding_window|window_size|attention_chunk_size": 4,
        r"num_(local_)?experts|n_routed_experts": 4,
        r"num_experts_per_tok": 2,
        r"(pad|decoder_start)_token_id": 1,
    }.items()
]
_DEPTH = re.compile(r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers")


def build_miniature(spec: ModelSpec, structure: Structure) -> Model:
    """Its random weights are large enough that a wrong position, mask or bias visibly changes the output."""
    config = copy.deepcopy(spec.config)
    # Two blocks are enough, unless later blocks have other shapes.
    kinds = {(unit.stack, tuple(weight.shape for weight in unit.weights)) for unit in structure.blocks[1:]}
    _shrink(config, uniform=len(kinds) <= 1 + 2 * structure.is_encoder_decoder)
    miniature = hf_internals.build_empty(spec.model_class, config, torch.float32)
    if sum(parameter.numel() for parameter in miniature.parameters()) > _MOST_PARAMETERS:
        raise ValueError("its sizes have names that are not known here")
    generator = torch.Generator().manual_seed(0)
    for module in miniature.modules():
        for name, empty in module.named_parameters(recurse=False):
            values = torch.randn(empty.shape, generator=generator)
            if empty.ndim > 1:
                values *= 0.7 if isinstance(module, nn.Embedding) else max(empty.shape[-2:]) ** -0.5
            else:
                values = 0.2 * values + (name == "weight")
            setattr(module, name, nn.Parameter(values))
    hf_internals.use_attention(miniature, "eager")
    return miniature


def _shrink(config: Config, *, uniform: bool) -> None:
    settings = dict(vars(config))
    depth = getattr(config, "num_hidden_layers", None)
    per_block = {name: value for name, value in settings.items() if isinstance(value, list) and len(value) == depth}
    uniform = uniform and all(value.count(value[0]) == len(value) for value in per_block.values())
    grouped = getattr(config, "num_key_value_heads", None) != getattr(config, "num_attention_heads", None)
    for name, value in settings.items():
        if name in config.sub_configs and value is not None:
            _shrink(value, uniform=uniform)
        elif name in per_block and uniform:
            setattr(config, name, value[:2])
        elif type(value) is not int or value <= 0:
            continue
        elif _DEPTH.fullmatch(name) and uniform:
            setattr(config, name, min(value, 2))
        elif name in ("num_key_value_heads", "num_kv_heads"):
            setattr(config, name, 2 if grouped else 4)
        elif size := next((size for pattern, size in _SIZES if pattern.fullmatch(name)), None):
            setattr(config, name, size)
