"""What a model's forward does to its head's output to make logits: a scale, a soft cap or a bias.

It is measured in each pass, by giving the model's own code known numbers in place of the head's output. So it needs
no list of families, and its constants are those of the real config.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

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
