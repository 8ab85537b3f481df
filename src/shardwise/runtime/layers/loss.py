"""Computes the head and the loss a chunk of tokens at a time, so that all logits never exist at once.

A model may scale, cap or bias its head's output. That tail is measured in each pass, by giving the model's own code
known numbers in place of the output. So it needs no list of families, and its constants are those of the real config.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwise.model.lora.layers import new_logits
from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.layers.linear import add_outer_product, autocast_input, multiply, summed_gradient
from shardwise.runtime.layers.token_loss import TokenLoss, softmax_in_place
from shardwise.sizes import MIB

_HOST_CHUNK_BYTES, _ACCELERATOR_CHUNK_BYTES = 32 * MIB, 128 * MIB
TailKind = Literal["none", "curve", "bias"]
"""A `curve` is a scale, a soft cap or both."""
_SMALL, _LARGE = 2.0**-30, 2.0**40  # a soft cap leaves the first as it is, and saturates at the second


@dataclass(frozen=True)
class HeadTail:
    """The logits are `cap * tanh(scale * (output + bias) / cap)`, or with no cap `scale * (output + bias)`."""

    scale: float = 1.0
    cap: float | None = None
    bias: Tensor | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        """Scales and caps in place. The caller has added the bias."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float | None:
        """The derivative of `apply_`, from its result. None if it is 1."""
        if self.cap is not None:
            return logits.square().mul_(-self.scale / self.cap**2).add_(self.scale)
        return None if self.scale == 1 else self.scale


def known_output(kind: TailKind, output: Tensor) -> Tensor:
    """What the model is given in place of its head's output. A curve is measured on the host, so nothing waits."""
    if kind == "curve":
        return torch.tensor([[[_SMALL, _LARGE]]], dtype=torch.float32, device="cpu")
    return output.new_zeros(1, 1, output.shape[-1]) if kind == "bias" else output


def measured_tail(kind: TailKind, logits: Tensor) -> HeadTail:
    """From the logits that the model made of `known_output`."""
    if kind == "curve":
        small, large = logits.flatten().tolist()
        return HeadTail(small / _SMALL, large if large < small / _SMALL * _LARGE / 2 else None)
    return HeadTail(bias=logits.flatten() if kind == "bias" else None)


def chunk_tokens(vocabulary: int, *, on_host: bool) -> int:
    return max((_HOST_CHUNK_BYTES if on_host else _ACCELERATOR_CHUNK_BYTES) // (4 * vocabulary), 64)


def head_scores(
    head: nn.Linear,
    hidden: Tensor,
    labels: Tensor,
    loss_scale: float | None,
    tail: HeadTail,
    loss: TokenLoss | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the summed loss, and each token's log-probability and (without gradients) whether it is the argmax.

    `loss_scale` is a promise that backward will start from the loss times this number. The head's gradient is then
    added to `head.weight.grad` during forward, and no second matrix of that size is made. With a `loss`, the
    gradient is that one's, and its scores take the place of the log-probabilities.
    """
    hidden = autocast_input(hidden)

    @torch.no_grad()
    def scored(loss: TokenLoss | None) -> tuple[Tensor, Tensor]:
        scores, greedy = torch.empty_like(labels, dtype=torch.float32), torch.empty_like(labels, dtype=torch.bool)
        for chunk in _chunks(labels, head.out_features):
            logits, own = head_logits(head, tail, hidden[chunk]), labels[chunk]
            # Ties go to the lowest id, as in greedy decoding. On the host, numpy's argmax is faster than torch's.
            likeliest = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
            greedy[chunk] = likeliest == own
            scores[chunk] = loss.differentiate(logits, own, chunk) if loss else softmax_in_place(logits, own)
            del logits
        return scores, greedy

    if loss is not None:
        loss.prepare(lambda: scored(None)[0])
    if not torch.is_grad_enabled():
        scores, greedy = scored(loss)
        return -scores.sum(), scores, greedy
    total, scores = _differentiated(head, hidden, labels, loss_scale, tail, loss or TokenLoss())
    return total, scores, torch.zeros_like(labels, dtype=torch.bool)


def head_logits(head: nn.Linear, tail: HeadTail, hidden: Tensor) -> Tensor:
    """Returns untracked float32 logits."""
    bias, new, columns = _additions(head, tail, hidden)
    logits = multiply(hidden, head.weight, bias, inputs_first=False).float()
    if new is not None:
        logits[:, columns] = new.float()
    return tail.apply_(logits)


def _additions(head: nn.Linear, tail: HeadTail, hidden: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns the total bias, and the replaced rows' logits and columns."""
    columns, new = new_logits(head, hidden)
    bias: Tensor | None = head.bias
    if tail.bias is not None:
        bias = tail.bias if bias is None else bias + tail.bias
        new = None if new is None else new + tail.bias[columns]
    return bias, new, columns


def _chunks(labels: Tensor, vocabulary: int) -> list[slice]:
    tokens, most = len(labels), chunk_tokens(vocabulary, on_host=labels.is_cpu)
    size = math.ceil(tokens / math.ceil(tokens / most)) if tokens else 1
    return [slice(start, start + size) for start in range(0, tokens, size)]


def logit_scores(logits: Tensor, labels: Tensor, loss: TokenLoss | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Does the work of `head_scores` from the model's own logits, for any other head."""
    logprobs = logits.float().log_softmax(-1).gather(1, labels[:, None])[:, 0]
    greedy = logits.argmax(-1) == labels
    if loss is None:
        return -logprobs.sum(), logprobs.detach(), greedy
    loss.prepare(logprobs.detach)
    gradient = logits.detach().to(torch.float32, copy=True)
    with torch.no_grad():
        scores = loss.differentiate(gradient, labels, slice(0, len(labels)))
    return (logits * gradient).sum(), scores, greedy


def _differentiated(
    head: nn.Linear, hidden: Tensor, labels: Tensor, loss_scale: float | None, tail: HeadTail, loss: TokenLoss
) -> tuple[Tensor, Tensor]:
    """Works out the gradients along with the loss, while each chunk's probabilities are at hand."""
    weight, (bias, new, columns) = head.weight, _additions(head, tail, hidden)
    to_hidden = torch.empty_like(hidden, dtype=torch.float32)
    to_weight = None
    if weight.requires_grad:
        to_weight = to_hidden.new_zeros(weight.shape) if loss_scale is None else summed_gradient(weight)
    to_bias = to_hidden.new_zeros(len(weight)) if bias is not None and bias.requires_grad else None
    to_new = None if new is None else to_hidden.new_empty(new.shape)
    logprobs = to_hidden.new_empty(len(labels))
    with torch.no_grad():
        for chunk in _chunks(labels, len(weight)):
            grad = multiply(hidden[chunk], weight, bias, inputs_first=False).float()
            if new is not None:
                grad[:, columns] = new[chunk].float()
            slope = tail.slope(tail.apply_(grad))
            logprobs[chunk] = loss.differentiate(grad, labels[chunk], chunk)
            if slope is not None:
                grad *= slope
            del slope
            if to_new is not None and columns is not None:
                to_new[chunk] = grad[:, columns]
                grad.index_fill_(1, columns, 0)
            if to_bias is not None:
                to_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            to_hidden[chunk] = multiply(grad, weight, None, inputs_first=True)
            if to_weight is not None:
                add_outer_product(to_weight, grad, hidden[chunk], 1.0 if loss_scale is None else loss_scale)
            del grad
    gradients: list[Any] = [(to_hidden, to_weight if loss_scale is None else None, to_bias, to_new)]

    def backward(scale: Tensor) -> list[Tensor | None]:
        return [None if each is None else each.mul_(scale) for each in gradients.pop()]  # so the graph lets go of them

    return with_backward(lambda *_: -logprobs.sum(), backward, hidden, weight, bias, new), logprobs
