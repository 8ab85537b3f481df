"""Turns a chunk of logits into the gradient of the cross-entropy. Other losses subclass `TokenLoss`."""

from collections.abc import Callable

from torch import Tensor


class TokenLoss:
    """Sees the supervised tokens of one pass, in its examples' order."""

    def prepare(self, logprobs: Callable[[], Tensor]) -> None:
        """A loss that couples tokens may ask for all their log-probabilities first, which runs the head once more."""

    def differentiate(self, logits: Tensor, labels: Tensor, chunk: slice) -> Tensor:
        """Overwrites the logits with the loss's gradient. Returns each token's score, here its log-probability."""
        logprobs = softmax_in_place(logits, labels)
        logits.scatter_add_(1, labels[:, None], logits.new_full((len(logits), 1), -1.0))
        return logprobs


def softmax_in_place(logits: Tensor, labels: Tensor) -> Tensor:
    """Turns the logits into probabilities, and returns the labels' log-probabilities."""
    chosen = logits.gather(1, labels[:, None])
    highest = logits.amax(1, keepdim=True)
    total = logits.sub_(highest).exp_().sum(1, keepdim=True)
    logits.div_(total)
    return (chosen - highest - total.log())[:, 0]
