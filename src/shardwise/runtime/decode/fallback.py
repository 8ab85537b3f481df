"""Decodes a model that rejects our cache. It uses its own, or none if that cannot be reordered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from shardwise import compat
from shardwise.runtime.decode.decoding import Decoding, Prompt, Row
from shardwise.weights.open_file import check_mapped_files


class FallbackDecoding(Decoding):
    """Admits prompts until the first is read, and then none until all have ended.

    They have one length, unless the probe has shown that the model leaves padding out.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._places: dict[Row, int] = {}
        """Maps each running row to its place in the last pass."""
        self._end_batch()

    def _end_batch(self) -> None:
        self._cache: Any = None
        self._encoded: Tensor | None = None
        self._seen = self._batch = 0
        """The last pass ended at this column of the padded rows, and had this many rows."""

    @property
    def used(self) -> int:
        return sum(row.length for row in self._places)

    def admit(self, prompt: Prompt) -> Row | None:
        if self._places and (self._seen or not self._share_a_batch([*(row.prompt for row in self._places), prompt])):
            return None
        row = Row(prompt, np.array(prompt.written if self._has_encoder else [*prompt.ids, *prompt.written]))
        self._places[row] = len(self._places)
        return row

    def _share_a_batch(self, prompts: Sequence[Prompt]) -> bool:
        longest, rows = max(each.length for each in prompts), sum(each.rows for each in prompts)
        reach = longest + max(each.new_tokens for each in prompts)
        longest_padded = min(self._switch, self._root.longest_shared_row, self._root.structure.context or reach)
        may_pad = self._root.fast.own_padding and reach <= longest_padded
        fits = rows <= self._shape.rows and reach <= self._shape.length and len(prompts) * longest <= self._chunk
        alike = may_pad or len({(len(each.ids), len(each.written)) for each in prompts}) == 1
        return fits and alike and not any(each.all_logits for each in prompts)

    def read(self, rows: Sequence[Row], most: int | None = None) -> dict[Row, Tensor]:
        rows = list(self._places)
        if self._has_encoder and not self._seen:
            sources = {"input_ids": torch.tensor([row.prompt.ids for row in rows])}
            outputs = self._forward(_adapters(rows), sources, encoder=True)
            self._encoded, self._wrap = outputs[0], type(outputs)
        stop, prompt = max(len(row.tokens) for row in rows), rows[0].prompt
        if prompt.all_logits or self._has_encoder or (stop > self._switch and not self._rereads):
            stop = self._seen + 1 if self._seen or prompt.all_logits or self._has_encoder else len(prompt.ids)
        logits = self._advance(rows, stop)
        return {row: logits[at, None] for at, row in enumerate(rows) if prompt.all_logits or not row.unread}

    def fork(self, row: Row) -> Row:
        self._places[twin := replace(row)] = self._places[row]
        return twin

    def free(self, row: Row, *, keep: bool = True) -> None:
        del self._places[row]
        if not self._places:
            self._end_batch()

    def step(self, rows: Sequence[Row], tokens: Sequence[int]) -> Tensor:
        for row, token in zip(rows, tokens, strict=True):
            row.tokens = np.append(row.tokens, token)
        if self._rereads and self._seen == self._switch and self._cache is not None:
            self._cache, stop = None, self._seen
            with compat.rotary_as_if_at(self._root.model, stop):  # No pass is larger than the plan allows.
                for each in range(min(max(self._chunk // len(rows), 1), stop), stop + 1):
                    self._advance(rows, each, stop + 1)
        return self._advance(rows, self._seen + 1, self._seen + 1)

    def _advance(self, rows: Sequence[Row], stop: int, width: int = 0) -> Tensor:
        """Reads up to column `stop` of the rows, which are padded on the left to the longest, or to `width`."""
        self._reorder(rows)
        width = max(width, *(len(row.tokens) for row in rows))
        padded = torch.tensor([[-1] * (width - len(row.tokens)) + row.tokens.tolist() for row in rows])[:, :stop]
        ids, mask = padded.clamp(min=0), (padded >= 0).long()
        new = slice(0 if self._cache is None else self._seen, None)
        inputs = {"decoder_input_ids" if self._has_encoder else "input_ids": ids[:, new]}
        inputs |= {} if mask.all() else {"attention_mask": mask}
        inputs |= {} if self._cache is None else {str(self._cache_name): self._cache}
        if self._encoded is not None:
            inputs["encoder_outputs"] = self._wrap(self._encoded)
        elif compat.accepts(self._root.model, "position_ids"):  # as `generate` does
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, new]
        outputs = self._forward(_adapters(rows), inputs | {"use_cache": self._cache_name is not None})
        kept = outputs.get(self._cache_name)
        self._cache, self._seen = kept if isinstance(kept, Cache) else None, stop
        for row in rows:
            row.length = len(row.tokens) - (width - stop)
        check_mapped_files()
        logits: Tensor = outputs.logits[:, -1].float()
        return logits

    def _reorder(self, rows: Sequence[Row]) -> None:
        if self._seen and (places := [self._places[row] for row in rows]) != list(range(self._batch)):
            index = torch.tensor(places)
            if self._encoded is not None:
                self._encoded = self._encoded.index_select(0, index.to(self._encoded.device))
            if self._cache is not None:
                self._cache.reorder_cache(index)  # It moves the index to each layer's device.
        self._places, self._batch = {row: at for at, row in enumerate(rows)}, len(rows)


def _adapters(rows: Sequence[Row]) -> Tensor:
    return torch.tensor([row.prompt.adapter for row in rows])
