"""Attention for many queries: in torch's fused kernels wherever they can do it, and otherwise in blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.kernels.fused_attention import attention_with_sums, c_attention, fused_attention
from shardwise.machine.capabilities import capabilities_for
from shardwise.runtime.layers.backward import recomputed
from shardwise.runtime.layers.dropout import dropout

QUERY_BLOCK = 128
"""How many queries' scores exist at once, where attention is not fused."""
_MASKED_BLOCK = 256  # queries
_ALIGNMENT = 8  # of a head's size, for the fused kernels


class AttentionSettings(NamedTuple):
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """[heads]: a score that takes part in each softmax, and has no value."""
    sees: Tensor | None = None
    causal: bool = False
    """This stands in for a mask in `sees`."""
    bias: Tensor | None = None


Part = tuple[Tensor, Tensor, AttentionSettings]
"""Holds some keys, their values, and the settings for them."""


def additive(sees: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor | None:
    if sees is None:
        return bias
    # Not -inf: a padding token attends to nothing, and its softmax must still be finite.
    return torch.where(sees, like.new_zeros(()) if bias is None else bias.to(like.dtype), torch.finfo(like.dtype).min)


def softmax_attention(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    """From [rows, heads, tokens, size] to [rows, tokens, heads, size]."""
    if settings.causal and settings.bias is not None:
        sees = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
        settings = settings._replace(sees=sees, causal=False)
    if settings.softcap is not None:
        return _in_blocks(query, key, value, settings)
    if settings.sinks is None:
        return _uncapped(query, key, value, settings)
    query, key, value = _with_sink_token(query, key, value, settings.sinks / settings.scale, settings.causal)
    if settings.sees is not None:
        settings = settings._replace(sees=pad(settings.sees, (1, 0), value=True))
    bias = None if settings.bias is None else pad(settings.bias, (1, 0))
    return _uncapped(query, key, value, settings._replace(bias=bias))[:, int(settings.causal) :]


def under_long_mask(
    query: Tensor, key: Tensor, value: Tensor, sees: Callable[[slice], Tensor], settings: AttentionSettings
) -> Tensor:
    """`sees` gives the mask's rows for some queries. It is never whole, and backward computes it again."""

    def attend(queries: Tensor, key: Tensor, value: Tensor, start: int) -> Tensor:
        rows = sees(slice(start, start + queries.shape[2]))
        seen = slice(int(rows.any(0).byte().argmax()), rows.shape[1])  # Keys before a sliding window are skipped.
        return softmax_attention(queries, key[:, :, seen], value[:, :, seen], settings._replace(sees=rows[:, seen]))

    blocks = enumerate(query.split(_MASKED_BLOCK, 2))
    return torch.cat([recomputed(attend, queries, key, value, at * _MASKED_BLOCK) for at, queries in blocks], 1)


def over_parts(query: Tensor, parts: Iterable[Part], sinks: Tensor | None) -> Tensor:
    """Attends to one part of the keys at a time. Their log-sum-exps join them exactly, and the sinks are a part too."""
    out = query.new_zeros((), dtype=torch.float32)
    total = out - torch.inf if sinks is None else sinks.float()[:, None]
    for key, value, settings in parts:
        found, sums = _with_sums(query, key, value, settings)
        total = torch.logaddexp(total, sums)
        out = out.lerp(found.float(), (sums - total).exp_()[..., None])
    return out.transpose(1, 2).to(query.dtype).contiguous()


def _with_sums(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> tuple[Tensor, Tensor]:
    if settings.softcap is None:
        given = query, key, value, additive(settings.sees, settings.bias, query), settings.causal, settings.scale
        if found := c_attention(*given) or attention_with_sums(*given):
            return found
    outputs, sums = [], []
    for queries, (keys, values, own) in _blocks(query, key, value, settings):
        sums.append((scores := _scores(queries, keys, own).float()).logsumexp(3))
        outputs.append(scores.softmax(3).to(values.dtype) @ values)
    return torch.cat(outputs, 2), torch.cat(sums, 2)


def _with_sink_token(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Turns the sinks into a first token, so that the fused kernels compute them and their gradient.

    Each query gets its head's sink as one more element, which only the new key reads. The new value is zero.
    Causal attention needs as many queries as keys, so it gets a first query too.
    """
    size = query.shape[-1]
    extra = _ALIGNMENT - size % _ALIGNMENT
    columns = pad(sinks.to(query.dtype).view(1, -1, 1, 1), (0, extra - 1)).expand(*query.shape[:-1], -1)
    query, key = torch.cat([query, columns], -1), pad(key, (0, extra, 1, 0))
    key[:, :, 0, size].fill_(1)
    return pad(query, (0, 0, 1, 0)) if causal else query, key, pad(value, (0, 0, 1, 0))


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if (group := query.shape[1] // key.shape[1]) > 1:
        return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return key, value


def _uncapped(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    if settings.dropout > 0 and not capabilities_for(query).fused_attention:
        if settings.causal:
            return _in_blocks(query, key, value, settings)
        return cast(Tensor, recomputed(_unfused, query * settings.scale, *_ungrouped(query, key, value), settings))
    bias, causal = additive(settings.sees, settings.bias, query), settings.causal
    if not settings.dropout and (found := c_attention(query, key, value, bias, causal, settings.scale)):
        return found[0].transpose(1, 2)
    # torch's kernels need keys and values of one size, and zeros change nothing.
    size, widest = value.shape[-1], max(key.shape[-1], value.shape[-1])
    query, key, value = (
        each if each.shape[-1] == widest else pad(each, (0, widest - each.shape[-1])) for each in (query, key, value)
    )
    is_grouped = key.shape[1] < query.shape[1] and capabilities_for(query).grouped_attention
    grouped = {"enable_gqa": True} if is_grouped else {}
    key, value = (key, value) if grouped else _ungrouped(query, key, value)
    out = fused_attention(query, key, value, bias, settings.dropout, is_causal=causal, scale=settings.scale, **grouped)
    return (out if size == widest else out[..., :size]).transpose(1, 2)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    """Backward recomputes a block's scores, so that memory does not grow with the square of the length."""
    return torch.cat([recomputed(_unfused, each, *part) for each, part in _blocks(query, key, value, settings)], 1)


def _blocks(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Iterator[tuple[Tensor, Part]]:
    """Yields blocks of scaled queries. A causal one gets only the keys up to its end, which nearly halves the work."""
    (key, value), stop = (each.contiguous() for each in _ungrouped(query, key, value)), 0
    for queries in (query * settings.scale).split(QUERY_BLOCK, 2):
        start, stop = stop, stop + queries.shape[2]
        keys, values = (key[:, :, :stop], value[:, :, :stop]) if settings.causal else (key, value)
        masks = settings.sees, settings.bias
        sees, bias = (each if each is None or each.shape[-2] == 1 else each[..., start:stop, :] for each in masks)
        yield queries, (keys, values, settings._replace(sees=sees, bias=bias))


def _scores(scaled_query: Tensor, key: Tensor, settings: AttentionSettings) -> Tensor:
    """In causal attention, the queries are those of the last keys."""
    bias = additive(settings.sees, settings.bias, scaled_query)
    if settings.causal:
        queries, keys = scaled_query.shape[2], key.shape[2]
        bias = scaled_query.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    scores = scaled_query @ key.mT
    if settings.softcap is not None:
        scores = scores.div_(settings.softcap).tanh_() * settings.softcap
    return scores if bias is None else scores.add_(bias)


def _unfused(scaled_query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    weights: Tensor = dropout(_scores(scaled_query, key, settings).softmax(-1, dtype=torch.float32), settings.dropout)
    return (weights.to(value.dtype) @ value).transpose(1, 2)
