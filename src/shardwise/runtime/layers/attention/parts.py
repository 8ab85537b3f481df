"""Attention of one chunk of a long prompt, over a part of the cache at a time, so that no temporary grows with it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shardwise.kernels.fused_attention import attention_with_sums
from shardwise.runtime.layers.attention.softmax import QUERY_BLOCK, AttentionSettings, additive


def over_parts(query: Tensor, parts: Iterable[tuple[Tensor, Tensor, AttentionSettings]]) -> Tensor:
    """Takes [1, heads, tokens, size], and each part's keys and values. Their log-sum-exps join them exactly."""
    out, total = None, None
    for key, value, settings in parts:
        found, sums = _with_sums(query, key, value, settings)
        if out is None or total is None:  # The sinks are a part too, whose values are zeros.
            out, total = torch.zeros_like(found, dtype=torch.float32), torch.full_like(sums, -torch.inf)
            total = total if settings.sinks is None else settings.sinks.float()[:, None]
        total = torch.logaddexp(total, sums)
        out.lerp_(found.float(), (sums - total).exp_()[..., None])
    assert out is not None
    return out.transpose(1, 2).to(query.dtype).contiguous()


def _with_sums(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> tuple[Tensor, Tensor]:
    bias = additive(settings.sees, settings.bias, query)
    if not settings.softcap and (
        found := attention_with_sums(query, key, value, bias, settings.causal, settings.scale)
    ):
        return found
    outputs, sums, (_, heads, count, size) = [], [], query.shape
    for start in range(0, count, QUERY_BLOCK):
        queries = query[:, :, start : start + QUERY_BLOCK].reshape(1, key.shape[1], -1, size)
        scores = (queries * settings.scale @ key.mT).view(1, heads, -1, key.shape[2]).float()
        if settings.softcap:
            scores.div_(settings.softcap).tanh_().mul_(settings.softcap)
        if settings.causal:
            scores += torch.full_like(scores[0, 0], -torch.inf).triu_(start + 1)
        elif bias is not None:
            scores += bias[..., start : start + QUERY_BLOCK, :]
        sums.append(scores.logsumexp(3))
        weights = scores.softmax(3).to(value.dtype).view(*queries.shape[:3], -1)
        outputs.append((weights @ value).view(1, heads, -1, value.shape[3]))
    return torch.cat(outputs, 2), torch.cat(sums, 2)
