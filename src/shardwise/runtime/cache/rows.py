"""Describes a prompt, and the sequences of tokens that hold slots of the cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwise.kernels.slot_lookup import Indices


def no_slots() -> Indices:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Sequence[int]
    new_tokens: int
    """At most this many tokens will follow `written`."""
    rows: int = 1
    """It will have at most this many beams or samples at once."""
    written: Sequence[int] = ()
    """These tokens of its reply are read too. An encoder-decoder model's begin with the decoder's first token."""
    adapter: int = 0
    key: str = ""
    """Names whatever else changes its keys and values. Only prompts with one adapter and key share a prefix."""
    all_logits: bool = False
    """Reading gives the logits after every token, so no prefix is used."""

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.written)


@dataclass(eq=False)
class Row:
    """Stands for one sequence that is being decoded, or that is kept as a prefix. Its arrays are never changed."""

    prompt: Prompt
    tokens: Indices
    """Holds what the decoder has read, and then what it has still to read."""
    key: Hashable = None
    """Rows share slots only if their keys are equal, and not None."""
    family: object = field(default_factory=object)
    """Forks of one prompt have this in common."""
    length: int = 0
    """This many tokens have been read."""
    cached: int = 0
    """This many of them came from a prefix."""
    slots: list[Indices] = field(default_factory=list)
    """Lists each pool's slot for each position, and then those of a draft tree. A window's oldest may be EMPTY."""
    source: Indices = field(default_factory=no_slots)
    """Lists the slots of the keys that cross-attention reads."""
    state: Indices = field(default_factory=no_slots)
    """Holds the slot of the recurrent state after `length` tokens, if there is any."""
    stops: Sequence[int] = ()
    """Reading pauses at these lengths, to keep a snapshot of the recurrent state."""

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.length


def common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length
