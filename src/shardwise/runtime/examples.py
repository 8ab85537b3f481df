"""What a model is asked to score, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

IGNORED = -100


@dataclass(frozen=True)
class Example:
    """Token ids as transformers takes them.

    For a causal model, labels line up with the inputs, unshifted, and are IGNORED where no loss is
    taken. For an encoder-decoder model, the inputs go to the encoder and the labels are the target.
    """

    input_ids: Sequence[int]
    labels: Sequence[int]

    def targets(self, encoder_decoder: bool) -> int:
        labels = self.labels if encoder_decoder else self.labels[1:]
        return len(labels) - labels.count(IGNORED)

    def length(self, encoder_decoder: bool) -> int:
        """Counts the tokens that pass through the model."""
        return len(self.input_ids) + (len(self.labels) if encoder_decoder else 0)

    @property
    def longer_side(self) -> int:
        return max(len(self.input_ids), len(self.labels))

    @property
    def sequences(self) -> tuple["Example", ...]:
        """Lists the plain examples that stand for it in a pass."""
        return (self,)


@dataclass(frozen=True)
class Continuation(Example):
    """An encoder-decoder model's example whose labels are only a part of a target, so they lack its start or end."""

    lead: Sequence[int]
    """The decoder's first inputs: its start token, and one more for each label at the beginning that is IGNORED."""


@dataclass(frozen=True)
class Preference(Example):
    """The chosen reply to a prompt, and the rejected one."""

    rejected: Example

    def targets(self, encoder_decoder: bool) -> int:
        return sum(each.targets(encoder_decoder) for each in self.sequences)

    def length(self, encoder_decoder: bool) -> int:
        return sum(each.length(encoder_decoder) for each in self.sequences)

    @property
    def sequences(self) -> tuple[Example, ...]:
        return Example(self.input_ids, self.labels), self.rejected


@dataclass(frozen=True)
class Question(Example):
    """A prompt for which the model writes its own replies. It has no labels."""

    row: Mapping[str, Any]
    """Holds its columns, for reward functions."""

    def answered(self, tokens: Sequence[int], decoder_start: int | None = None) -> Example:
        """`decoder_start` is the token from which an encoder-decoder model wrote the answer."""
        if decoder_start is not None:
            return Continuation(self.input_ids, tokens, [decoder_start])
        return Example([*self.input_ids, *tokens], [*[IGNORED] * len(self.input_ids), *tokens])

    @property
    def sequences(self) -> tuple[Example, ...]:
        return (Example([*self.input_ids, 0], [*self.input_ids, 0]),)


LengthShares = tuple[float, float]
"""For an encoder-decoder model: the longest input and the longest target, as shares of the longer."""


class Scores(NamedTuple):
    loss: Tensor
    """The negative log-likelihood of all targets, summed. Gradients flow from it alone."""
    tokens: Tensor
    """[2, targets]: each one's log-probability, and 1 if it was the likeliest. It stays on the device."""
    owners: Tensor
    """[targets]: the example that each belongs to."""
    examples: int
    balance: float = 0
    """Each example's load-balancing loss times its targets, summed. If there is one, `loss` includes its share."""

    @property
    def logprobs(self) -> Tensor:
        """[examples], float64, on the host."""
        values = self.tokens[0].cpu().double()
        return values.new_zeros(self.examples).index_add_(0, self.owners, values)


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
