"""The attention function that transformers' models call. Only it knows that rows are packed or share a KV cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import hf_internals
from shardwise.kernels.fused_attention import fused_attention
from shardwise.kernels.step_attention import StepAttention
from shardwise.layers.dropout import dropout, dropped_attention
from shardwise.layers.kv_cache import SharedLayer
from shardwise.layers.masks import Mask
from shardwise.layers.packing import PackedBatch
from shardwise.layers.trace_target import capabilities_for

_BLOCK = 128
# Arguments that are safe to ignore: they either do not affect attention, or are already part of the mask.
_HARMLESS = frozenset(
    {
        *("cache_position", "encoder_attention_mask", "encoder_hidden_states", "position_ids"),
        *("output_attentions", "output_hidden_states", "output_router_logits", "sliding_window", "use_cache"),
    }
)


def use_shared_attention(model: hf_internals.Model) -> None:
    hf_internals.register_attention(attend, Mask)
    hf_internals.use_attention(model, hf_internals.ATTENTION)


@dataclass(frozen=True)
class _Settings:
    scale: float
    softcap: float | None
    dropout: float


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    packed_batch: PackedBatch | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, tokens, size] to [rows, tokens, heads, size]."""
    for name, setting in others.items():
        if setting is not None and name not in _HARMLESS:
            raise NotImplementedError(f"attention has the unknown argument {name}")
    settings = _Settings(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    if query.dtype != value.dtype:  # under autocast, rotary embeddings promote queries and keys to float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    if packed_batch is not None:
        assert attention_mask is not None and position_bias is None
        return _over_packed_batch(query, key, value, attention_mask, packed_batch, settings), None
    if layer := getattr(key, "layer", None):
        step = _step_attention(layer, attention_mask, position_bias, query)
        return step(query[:, :, 0], layer.pools[0], layer.pools[1], settings.scale, softcap)[:, None], None
    sees = None if attention_mask is None else attention_mask.dense(query.device)
    if attention_mask is not None:
        is_causal = attention_mask.causal
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(is_causal) and sees is None and query.shape[2] > 1
    return _softmax_attention(query, key, value, sees, causal, position_bias, settings).contiguous(), None


def _additive(sees: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor | None:
    if sees is None:
        return bias
    # Not -inf: a padding token attends to nothing, and its softmax must still be finite.
    return torch.where(sees, like.new_zeros(()) if bias is None else bias.to(like.dtype), torch.finfo(like.dtype).min)


def _step_attention(layer: SharedLayer, mask: Mask | None, bias: Tensor | None, query: Tensor) -> StepAttention:
    state, kind = layer.state, (mask, query.device)
    assert state.lookup is not None
    if kind not in state.attentions or state.attentions[kind][0] is not bias:
        added = _additive(None if mask is None else mask.unskipped(query.device), bias, query)
        step = StepAttention(state.lookup.on(query.device), None if added is None else added[:, :, 0])
        state.attentions[kind] = bias, step
    return state.attentions[kind][1]


def _over_packed_batch(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, packed_batch: PackedBatch, settings: _Settings
) -> Tensor:
    sizes = [span.size for span in packed_batch.spans]
    own = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
    outputs = []
    for (queries, keys, values), (seen, sees) in zip(own, mask.over(packed_batch, query.device), strict=True):
        if seen is not None:
            keys, values = key.index_select(2, seen), value.index_select(2, seen)
        outputs.append(_softmax_attention(queries, keys, values, sees, sees is None, None, settings))
    return torch.cat(outputs, 1)


def _softmax_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sees: Tensor | None,
    causal: bool,
    bias: Tensor | None,
    settings: _Settings,
) -> Tensor:
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    unfused_dropout = settings.dropout > 0 and not capabilities_for(query).fused_attention
    unfused = settings.softcap is not None or unfused_dropout
    if causal and unfused and bias is None:
        return _causal_in_blocks(query, key, value, settings)
    if causal and bias is not None:
        sees = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
        causal = False
    bias = _additive(sees, bias, query)
    if unfused:
        return _unfused_attention(query * settings.scale, key, value, bias, settings)
    out = fused_attention(query, key, value, bias, settings.dropout, is_causal=causal, scale=settings.scale)
    return out.transpose(1, 2)


def _unfused_attention(
    scaled_query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, settings: _Settings
) -> Tensor:
    if settings.softcap is None:
        return dropped_attention(scaled_query, key, value, bias, settings.dropout).transpose(1, 2)
    scores = settings.softcap * torch.tanh(scaled_query @ key.mT / settings.softcap)
    weights = (scores if bias is None else scores.add_(bias)).softmax(-1, dtype=torch.float32)
    return (dropout(weights, settings.dropout).to(value.dtype) @ value).transpose(1, 2)


def _causal_in_blocks(query: Tensor, key: Tensor, value: Tensor, settings: _Settings) -> Tensor:
    """Each block of queries attends only to the keys up to its end, which nearly halves the work and the memory."""
    key, value, outputs, stop = key.contiguous(), value.contiguous(), [], 0
    for queries in (query * settings.scale).split(_BLOCK, 2):
        start, stop = stop, stop + queries.shape[2]
        future = queries.new_full((stop - start, stop), -torch.inf).triu_(start + 1)
        outputs.append(_unfused_attention(queries, key[:, :, :stop], value[:, :, :stop], future, settings))
    return torch.cat(outputs, 1)
