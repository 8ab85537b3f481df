"""Decoding across the length at which LongRoPE changes from its short factors to its long ones.

Keys that were cached with the short factors are wrong past that length, so transformers reads the whole sequence again
in one pass. That pass could be far larger than the plan allows. Here the decoding is started again instead, with the
long factors forced, which gives the same keys and values in the same cache and with the same passes as before.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from shardwise import compat
from shardwise.runtime.decode.decoding import Decoding
from shardwise.runtime.examples import shared_length
from shardwise.runtime.root import Root


class LongRopeDecoding(Decoding):
    """For prompts of one length. `make` gives a new decoding whose prompts will be longer by that many tokens."""

    def __init__(self, root: Root, make: Callable[[int], Decoding]) -> None:
        self._root, self._make = root, make
        self._switch = int(root.structure.rope_rescale_from)
        self._inner = make(0)

    def start(self, prompts: Sequence[Sequence[int]], first_token: int | None) -> Tensor:
        self._prompts = prompts
        self._rows: list[tuple[int, tuple[int, ...]]] = [(index, ()) for index in range(len(prompts))]
        """For each row, the index of its prompt and its new tokens."""
        return self._inner.start(prompts, first_token)

    def select(self, rows: Sequence[int]) -> None:
        self._rows = [self._rows[row] for row in rows]
        self._inner.select(rows)

    def step(self, tokens: Sequence[int]) -> Tensor:
        if len(self._prompts[0]) + len(self._rows[0][1]) == self._switch:
            self._read_again()
        self._rows = [(index, (*new, token)) for (index, new), token in zip(self._rows, tokens, strict=True)]
        return self._inner.step(tokens)

    def _read_again(self) -> None:
        """New tokens on which all of a prompt's rows agree are read as part of it, and the rest step by step."""
        one_row = dict(self._rows)  # of each prompt that is still going
        agreed = min(shared_length(one_row[index], new) for index, new in self._rows)
        agreed *= self._root.fast.prompt_chunks  # without them a prompt is read in one pass, so it may not grow
        self._inner = self._make(agreed)  # this frees the old cache before the new one is filled
        with compat.rotary_as_if_at(self._root.model, self._switch):
            self._inner.start([[*self._prompts[index], *new[:agreed]] for index, new in one_row.items()], None)
            self._inner.select([list(one_row).index(index) for index, _ in self._rows])
            for tokens in zip(*(new[agreed:] for _, new in self._rows), strict=True):
                self._inner.step(tokens)
