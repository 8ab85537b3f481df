"""The head and the cross-entropy, a chunk of tokens at a time, so that all logits never exist at once."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.layers.head_tail import HeadTail
from shardwise.layers.linear import add_outer_product, autocast_input, multiply, summed_gradient
from shardwise.layers.new_rows import new_logits
from shardwise.sizes import MIB

_HOST_CHUNK_BYTES, _ACCELERATOR_CHUNK_BYTES = 32 * MIB, 128 * MIB
_NO_TAIL = HeadTail()


def chunk_tokens(vocabulary: int, *, on_host: bool) -> int:
    return max((_HOST_CHUNK_BYTES if on_host else _ACCELERATOR_CHUNK_BYTES) // (4 * vocabulary), 64)


def head_scores(
    head: nn.Linear, hidden: Tensor, labels: Tensor, loss_scale: float | None, tail: HeadTail = _NO_TAIL
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and for each token its log-probability and whether greedy decoding would choose it.

    `loss_scale` is a promise that backward will start from the loss times this number. The head's gradient is then
    added to `head.weight.grad` during forward, and no second matrix of that size is made.
    """
    hidden = autocast_input(hidden)
    columns, new = new_logits(head, hidden)
    bias: Tensor | None = head.bias
    if tail.bias is not None:
        bias = tail.bias if bias is None else bias + tail.bias
        new = None if new is None else new + tail.bias[columns]
    if torch.is_grad_enabled():
        loss, logprobs = _HeadLoss.apply(hidden, head.weight, bias, new, columns, labels, loss_scale, tail)  # type: ignore[no-untyped-call]
        return loss, logprobs, torch.zeros_like(labels, dtype=torch.bool)
    logprobs, greedy = (
        torch.empty_like(labels, dtype=torch.float32),
        torch.empty_like(labels, dtype=torch.bool),
    )
    for chunk in _chunks(labels, head.out_features):
        logits = multiply(hidden[chunk], head.weight, bias, inputs_first=False).float()
        if new is not None:
            logits[:, columns] = new[chunk]
        greedy[chunk] = _likeliest(tail.apply_(logits)) == labels[chunk]
        logprobs[chunk] = _softmax_in_place(logits, labels[chunk])
        del logits
    return -logprobs.sum(), logprobs, greedy


def _chunks(labels: Tensor, vocabulary: int) -> list[slice]:
    tokens, most = len(labels), chunk_tokens(vocabulary, on_host=labels.is_cpu)
    size = math.ceil(tokens / math.ceil(tokens / most)) if tokens else 1
    return [slice(start, start + size) for start in range(0, tokens, size)]


def logit_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same from the model's own logits, for heads that are more than one linear layer."""
    logprobs = logits.float().log_softmax(-1).gather(1, labels[:, None])[:, 0]
    return -logprobs.sum(), logprobs.detach(), logits.argmax(-1) == labels


def _likeliest(logits: Tensor) -> Tensor:
    """The lowest id among equals, as in greedy decoding. On the host, numpy's argmax is faster than torch's."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _softmax_in_place(logits: Tensor, labels: Tensor) -> Tensor:
    """Turns the logits into probabilities, and returns the labels' log-probabilities."""
    chosen = logits.gather(1, labels[:, None])
    highest = logits.amax(1, keepdim=True)
    total = logits.sub_(highest).exp_().sum(1, keepdim=True)
    logits.div_(total)
    return (chosen - highest - total.log())[:, 0]


class _HeadLoss(torch.autograd.Function):
    """Works out the gradients along with the loss, while each chunk's probabilities are at hand.

    `new` holds logits that replace those in `columns`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        new: Tensor | None,
        columns: slice,
        labels: Tensor,
        loss_scale: float | None,
        tail: HeadTail,
    ) -> tuple[Tensor, Tensor]:
        to_hidden = torch.empty_like(hidden, dtype=torch.float32)
        to_weight = None
        if ctx.needs_input_grad[1]:
            to_weight = to_hidden.new_zeros(weight.shape) if loss_scale is None else summed_gradient(weight)
        to_bias = to_hidden.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        to_new = None if new is None else to_hidden.new_empty(new.shape)
        logprobs = to_hidden.new_empty(len(labels))
        for chunk in _chunks(labels, len(weight)):
            grad = multiply(hidden[chunk], weight, bias, inputs_first=False).float()
            if new is not None:
                grad[:, columns] = new[chunk]
            slope = tail.slope(tail.apply_(grad))
            logprobs[chunk] = _softmax_in_place(grad, labels[chunk])
            grad.scatter_add_(1, labels[chunk, None], grad.new_full((len(grad), 1), -1.0))
            if slope is not None:
                grad *= slope
            del slope
            if to_new is not None:
                to_new[chunk] = grad[:, columns]
                grad[:, columns] = 0
            if to_bias is not None:
                to_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            to_hidden[chunk] = multiply(grad, weight, None, inputs_first=True)
            if to_weight is not None:
                add_outer_product(to_weight, grad, hidden[chunk], 1.0 if loss_scale is None else loss_scale)
            del grad
        ctx.gradients = to_hidden, to_weight if loss_scale is None else None, to_bias, to_new
        ctx.mark_non_differentiable(logprobs)
        return -logprobs.sum(), logprobs

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None, None, None
