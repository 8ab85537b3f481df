"""How a chunk of logits becomes its gradient. Each objective has its own way, and this is the cross-entropy's."""

from collections.abc import Callable

from torch import Tensor


class TokenLoss:
    """For the supervised tokens of one pass, in the order of its examples."""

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
