"""The one interface through which any model decodes: `admit` and `read` prompts, then `reserve` and `step` in turn.

Logits are [tokens, vocabulary], in float32 on the model's device, and valid until the next call. After a pass has
raised, its rows must be freed without being kept.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise import compat
from shardwise.machine.capabilities import sent
from shardwise.runtime.cache.paged import Prompt, Row
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.layers.adapters import using_adapters
from shardwise.runtime.limits import BatchLimit
from shardwise.runtime.root import Root

__all__ = ["Decoding", "Node", "Prompt", "Row"]


class Node(NamedTuple):
    """Holds one token of a row's draft tree."""

    row: Row
    token: int
    path: tuple[int, ...]
    """Lists its ancestors' numbers and then its own. Each number stands for a cache slot."""


class Decoding(ABC):
    def __init__(self, root: Root, context: DeviceContext, call: Callable[..., Any], limit: BatchLimit) -> None:
        assert limit.cache is not None
        self._root, self._context, self._call = root, context, call
        self._shape, self._chunk, self.capacity = limit.cache, limit.tokens, limit.cache.slots
        self._part_tokens = -(-limit.tokens // limit.in_flight)
        self._part_rows = -(-limit.cache.rows // limit.step_parts)
        self._longest = limit.cache.length + (limit.draft.slots if limit.draft else 0)
        self._has_encoder, self._switch = root.structure.is_encoder_decoder, root.structure.rope_rescale_from
        self._cache_name = compat.cache_argument(root.model)
        self._takes_logits_to_keep = compat.accepts(root.model, "logits_to_keep")
        self._rereads = compat.drops_cache_for_long_rope(root.model)
        """Under LongRoPE, a row that outgrows the short factors is read again with the long ones."""

    def holds(self, prompt: Prompt) -> bool:
        """Says whether the prompt could run to its end alone."""
        shape, length = self._shape, prompt.length
        fits = length + prompt.rows * prompt.new_tokens <= shape.slots and length + prompt.new_tokens <= shape.length
        return fits and prompt.rows <= shape.rows

    @property
    @abstractmethod
    def used(self) -> int:
        """Counts the tokens that running rows hold, out of `capacity`."""

    @abstractmethod
    def admit(self, prompt: Prompt) -> Row | None:
        """Returns the prompt's unread row, or None if it must wait. One that it `holds` never waits for nothing."""

    @abstractmethod
    def read(self, rows: Sequence[Row], most: int | None = None) -> dict[Row, Tensor]:
        """Runs one pass over the unread tokens of the first of these rows, at most `most` if they can be cut.

        Returns the last logits of each row that is now read. With `all_logits` it gives those of every token just read.
        """

    @abstractmethod
    def fork(self, row: Row) -> Row: ...

    @abstractmethod
    def free(self, row: Row, *, keep: bool = True) -> None:
        """With `keep`, what the row has read stays as a prefix."""

    def select(self, rows: Sequence[Row], parents: Sequence[int]) -> list[Row]:
        """Returns a row for each parent among one prompt's rows, and frees the others. The last to end is kept."""
        chosen = [self.fork(rows[each]) if each in parents[:at] else rows[each] for at, each in enumerate(parents)]
        for at, row in enumerate(rows):
            if at not in parents:
                self.free(row, keep=not parents and not at)
        return chosen

    def reserve(self, rows: Sequence[Row], tokens: int = 1) -> bool:
        """Says whether the next step or tree has room for this many more tokens in each row."""
        return True

    @abstractmethod
    def step(self, rows: Sequence[Row], tokens: Sequence[int]) -> Tensor:
        """Adds a token to each row. They must be all the running rows that are read."""

    def close(self) -> None:  # noqa: B027
        """Frees the running rows, and leaves the prefixes for the next decoding."""

    def _send(self, tensor: Tensor) -> Tensor:
        return sent(tensor, self._context.input_device)

    def _forward(self, adapters: Tensor, inputs: dict[str, Any], kept: int | Tensor = 1, encoder: bool = False) -> Any:
        """Runs the model, for the logits of its last `kept` tokens or those at these places, or only its encoder."""
        inputs = inputs | {"logits_to_keep": kept} if self._takes_logits_to_keep and not encoder else inputs
        inputs = {name: self._send(value) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        with torch.no_grad(), using_adapters(self._send(adapters) if self._root.has_adapters else None):
            self._root.forget_lengths()
            return self._call(lambda root: (root.model.get_encoder() if encoder else root.model)(**inputs))
