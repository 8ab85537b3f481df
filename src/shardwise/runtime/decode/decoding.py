"""Decodes a batch: call `start`, then `select` and `step` in turn.

Each call gives the next token's logits as [rows, vocabulary], in float32 on the model's device.
They are valid until the next call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from shardwise import compat
from shardwise.kernels.slot_lookup import ABSENT
from shardwise.machine.capabilities import sent
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.decode.static_steps import StaticSteps
from shardwise.runtime.layers.kv_cache import CacheState, shared_cache
from shardwise.runtime.layers.slot_table import Indices, SlotTable
from shardwise.runtime.root import Root
from shardwise.runtime.scoring import pad
from shardwise.weights.open_file import check_mapped_files


class Decoding(ABC):
    @abstractmethod
    def start(self, prompts: Sequence[Sequence[int]], first_token: int | None) -> Tensor:
        """Prefills one row per prompt. An encoder-decoder model's decoder begins with `first_token`."""

    @abstractmethod
    def select(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order. A row may be repeated or left out."""

    @abstractmethod
    def step(self, tokens: Sequence[int]) -> Tensor:
        """Adds a token to each row."""

    def close(self) -> None:  # noqa: B027
        """Ends a decoding in which no call failed."""


class _ModelDecoding(Decoding):
    def __init__(self, root: Root, context: DeviceContext, call: Callable[..., Any]) -> None:
        self._root, self._context, self._call = root, context, call
        self._cache_name = compat.cache_argument(root.model)
        self._ids_name = "decoder_input_ids" if root.structure.is_encoder_decoder else "input_ids"
        self._last_only = {"logits_to_keep": 1} if compat.accepts(root.model, "logits_to_keep") else {}

    def _forward(self, **inputs: Any) -> Any:
        device = self._context.input_device
        inputs = {name: sent(value, device) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        with torch.no_grad():
            self._root.forget_lengths()
            return self._call(lambda root: root.model(**self._last_only | inputs))

    def _logits(self, outputs: Any) -> Tensor:
        return self._checked(outputs.logits[:, -1])

    def _checked(self, logits: Tensor) -> Tensor:
        check_mapped_files()
        return logits.float()


class SharedDecoding(_ModelDecoding):
    """Uses the shared KV cache. Causal prompts are left-padded, and prefilled `chunk` tokens a pass."""

    def __init__(
        self, root: Root, context: DeviceContext, call: Callable[..., Any], new_slots: int, chunk: int
    ) -> None:
        super().__init__(root, context, call)
        self._new_slots, self._chunk = new_slots, chunk
        self._static = StaticSteps(context) if root.fast.replay and context.recorder else None
        self._cross: CacheState | None = None
        self._source: SlotTable | None = None

    def start(self, prompts: Sequence[Sequence[int]], first_token: int | None) -> Tensor:
        ids, mask = pad(prompts, "left" if first_token is None else "right")
        count, length = ids.shape
        capacity = (length if first_token is None else 1) + self._new_slots
        self._own = CacheState(count, capacity, latent=self._root.latent)
        self._cache = self._new_cache()
        self._slot_table = SlotTable.of_prompts(mask.numpy())
        self._positions = mask.sum(1, keepdim=True).numpy()
        if first_token is None:
            return self._logits(self._read_prompts(ids, mask))
        self._cross = CacheState(count, length, grows=False)
        self._cache = EncoderDecoderCache(self._cache, shared_cache(self._cross))
        self._source, self._slot_table = self._slot_table, SlotTable.of_prompts(np.ones((count, 1), np.int64))
        first = torch.full((count, 1), first_token)
        return self._logits(self._advance(input_ids=ids, attention_mask=_padding(mask), decoder_input_ids=first))

    def _new_cache(self) -> Any:
        return shared_cache(self._own)

    def _read_prompts(self, ids: Tensor, mask: Tensor) -> Any:
        count, length = ids.shape
        positions = _positions(mask)
        whole = length > self._root.structure.rope_rescale_from or self._root.fast.whole_prompts
        for chunk in self._chunks(length, length if whole else max(self._chunk // count, 1)):
            seen = _padding(mask[:, : chunk.stop])
            outputs = self._advance(input_ids=ids[:, chunk], position_ids=positions[:, chunk], attention_mask=seen)
        return outputs

    def _chunks(self, length: int, size: int) -> list[slice]:
        return [slice(max(stop - size, 0), stop) for stop in range(length % size or size, length + 1, size)]

    def select(self, rows: Sequence[int]) -> None:
        self._slot_table, self._positions = self._slot_table.selected(rows), self._positions[rows]
        self._source = self._source and self._source.selected(rows)

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._slot_table = self._slot_table.extended(self._own.capacity)
        logits = self._step(self._slot_table, tokens, self._positions, self._static)
        self._positions = self._positions + 1
        return logits

    def _step(self, table: SlotTable, tokens: Sequence[int], positions: Indices, static: StaticSteps | None) -> Tensor:
        """Each row's token goes in the last of its slots."""
        caches = [(self._own, table), *([(self._cross, self._source)] if self._cross and self._source else [])]
        if static is not None:
            return self._checked(static(self._one_token, caches, tokens, positions))
        for state, slots in caches:
            state.begin_step(slots.lookup)
        padding = _padding((caches[-1][1].lookup.slots != ABSENT).long())
        return self._checked(self._one_token(torch.tensor(tokens)[:, None], torch.tensor(positions), padding))

    def _one_token(self, ids: Tensor, positions: Tensor, padding: Tensor | None) -> Tensor:
        if self._cross is None:
            outputs = self._advance(input_ids=ids, position_ids=positions, attention_mask=padding)
        else:  # the keys and values made from the encoder's output are stored, so only its length matters
            encoded = BaseModelOutput(torch.empty(len(ids), self._cross.capacity, 0, device=self._context.input_device))
            outputs = self._advance(decoder_input_ids=ids, encoder_outputs=encoded, attention_mask=padding)
        logits: Tensor = outputs.logits[:, -1].float()
        return logits

    def _advance(self, **inputs: Any) -> Any:
        return self._forward(**inputs, **{str(self._cache_name): self._cache}, use_cache=True)


def _padding(mask: Tensor) -> Tensor | None:
    return None if mask.all() else mask


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


class FallbackDecoding(_ModelDecoding):
    """Uses the model's own cache, or none if that cannot be reordered.

    Prompts have one length, unless the probe has shown that the model leaves padding out.
    """

    def start(self, prompts: Sequence[Sequence[int]], first_token: int | None) -> Tensor:
        self._ids, self._mask = pad(prompts, "left")
        self._encoded: Tensor | None = None
        self._cache = None
        if first_token is not None:
            source, self._ids = self._ids.to(self._context.input_device), torch.full((len(prompts), 1), first_token)
            self._mask = torch.ones_like(self._ids)
            with torch.no_grad():
                outputs = self._call(lambda root: root.model.get_encoder()(input_ids=source))
            self._encoded, self._wrap = outputs[0], type(outputs)
        return self._advance()

    def select(self, rows: Sequence[int]) -> None:
        if list(rows) == list(range(len(self._ids))):
            return
        index = torch.tensor(rows)
        self._ids, self._mask = self._ids[index], self._mask[index]
        if self._encoded is not None:
            self._encoded = self._encoded.index_select(0, index.to(self._encoded.device))
        if self._cache is not None:
            self._cache.reorder_cache(index)  # it moves the index to each layer's device

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._ids = torch.cat([self._ids, torch.tensor(tokens)[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._advance()

    def _advance(self) -> Tensor:
        inputs: dict[str, Any] = {self._ids_name: self._ids, "use_cache": self._cache_name is not None}
        new, padded = slice(0 if self._cache is None else -1, None), not self._mask.all()
        if self._cache is not None:
            inputs |= {self._ids_name: self._ids[:, new], str(self._cache_name): self._cache}
        if padded:
            inputs["attention_mask"] = self._mask
        if self._encoded is None and compat.accepts(self._root.model, "position_ids"):  # as `generate` does
            inputs["position_ids"] = _positions(self._mask)[:, new]
        if self._encoded is not None:
            inputs["encoder_outputs"] = self._wrap(self._encoded)
        outputs = self._forward(**inputs)
        kept = outputs.get(self._cache_name)
        self._cache = kept if compat.is_reorderable(kept) else None
        return self._logits(outputs)
