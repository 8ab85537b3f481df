"""The model's own attention mask, kept as a function until attention evaluates it on each token's true position."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.packing import PackedBatch, Span, Varlen


class Mask:
    """transformers builds one in each pass, in place of a tensor, and hands it to every block."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._dense: dict[torch.device, Tensor | None] = {}
        self._spans: dict[torch.device, list[tuple[Tensor | None, Tensor | None]]] = {}
        self._varlen: dict[torch.device, Varlen | None] = {}
        self.causal = bool(arguments.get("allow_is_causal_skip", True))
        """What a result of None from `dense` means: causal attention if true, and otherwise full attention."""

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        """Some of its queries. In a prompt, Gemma 4's last blocks compute only the token whose logits are wanted."""
        rows, heads, queries, keys = index
        assert rows == heads == keys == slice(None)
        return Mask(**compat.of_queries(self._arguments, queries))

    @cached_property
    def _evaluated(self) -> Tensor | None:
        return compat.boolean_mask(self._arguments)

    def dense(self, device: torch.device) -> Tensor | None:
        """[rows, 1, queries, keys], true where a query attends to a key. None if no explicit mask is needed."""
        if device not in self._dense:
            self._dense[device] = None if self._evaluated is None else self._evaluated.to(device)
        return self._dense[device]

    @property
    def is_plain(self) -> bool:
        """Says whether each token sees just itself and all those before it."""
        return compat.is_plain_causal(self._arguments["mask_function"])

    def between(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Says which of these positions attend to which. They broadcast, and the result is on the queries' device."""
        home = self._arguments["device"]
        zero = torch.zeros(1, 1, dtype=torch.long, device=home)
        allowed: Tensor = self._arguments["mask_function"](zero, zero, sent(queries, home), sent(keys, home))
        return allowed.to(queries.device)

    def varlen(self, packed_batch: PackedBatch, device: torch.device) -> Varlen | None:
        """None unless each span is the end of one sequence, under a plain causal mask."""
        if device not in self._varlen:
            self._varlen[device] = packed_batch.varlen(device) if self.is_plain else None
        return self._varlen[device]

    def over(self, packed_batch: PackedBatch, device: torch.device) -> list[tuple[Tensor | None, Tensor | None]]:
        """For each span, the indices of its keys (None: its own tokens) and its boolean mask (None: causal)."""
        if device not in self._spans:
            self._spans[device] = [
                (None if span.keys is None else sent(span.keys, device), self._sees(span, device))
                for span in packed_batch.spans
            ]
        return self._spans[device]

    def _sees(self, span: Span, device: torch.device) -> Tensor | None:
        sees = None if span.sees is None else sent(span.sees, device)
        if self.is_plain:
            return sees
        # Another mask, such as a sliding window. It applies to positions within a sequence, not within the packed row.
        queries = sent(span.positions, device)
        allowed = self.between(queries[:, None], (queries if span.key_positions is None else span.key_positions)[None])
        return allowed if sees is None else allowed & sees
