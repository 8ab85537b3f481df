"""The attention function that transformers' models call. Only it knows that rows are packed or share a KV cache."""

import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.kernels.fused_attention import takes_varlen, varlen_attention
from shardwise.kernels.slot_lookup import SlotLookup
from shardwise.kernels.step_attention import StepAttention
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.attention import softmax
from shardwise.runtime.layers.attention.latent import latent_step, unless_stand_ins
from shardwise.runtime.layers.attention.softmax import AttentionSettings, additive, softmax_attention
from shardwise.runtime.layers.kv_cache import PagedLayer, Prefill
from shardwise.runtime.layers.packing import LONG_SPAN, PackedBatch, Span

in_place_of_attention = ContextVar[Callable[..., Tensor]]("in_place_of_attention", default=operator.call)
"""It is called with a function that attends over the packed row, and with the queries, keys and values."""
# Arguments that are safe to ignore: they either do not affect attention, or are already part of the mask.
_HARMLESS = {
    *("cache_position", "encoder_attention_mask", "encoder_hidden_states", "position_ids"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("logits_to_keep", "sliding_window", "use_cache"),
}


class Mask:
    """Keeps the model's mask as a function, for each token's true position. transformers builds one in each pass."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._dense: dict[torch.device, Tensor | None] = {}
        self._spans: dict[torch.device, list[tuple[Tensor | None, Any]]] = {}
        self.varlen = cache(PackedBatch.varlen)
        self.causal = bool(arguments.get("allow_is_causal_skip", True))
        """What a result of None from `dense` means: causal attention if true, and otherwise full attention."""

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        """Some of its queries. In a prompt, Gemma 4's last blocks compute only the token whose logits are wanted."""
        rows, heads, queries, keys = index
        assert rows == heads == keys == slice(None)
        return Mask(**compat.of_queries(self._arguments, queries))

    def dense(self, device: torch.device) -> Tensor | None:
        """[rows, 1, queries, keys], true where a query attends to a key. None if no explicit mask is needed."""
        if device not in self._dense:
            mask = next(iter(self._dense.values())) if self._dense else compat.boolean_mask(self._arguments)
            self._dense[device] = None if mask is None else sent(mask, device)
        return self._dense[device]

    @cached_property
    def is_plain(self) -> bool:
        """Says whether each token sees just itself and all those before it."""
        return compat.is_plain_causal(self._arguments["mask_function"])

    def between(self, queries: Tensor, keys: Tensor, device: torch.device) -> Tensor:
        """Says which of these positions attend to which. They broadcast, and the result is on this device."""
        home = self._arguments["device"]
        zero = torch.zeros(1, 1, dtype=torch.long, device=home)
        allowed: Tensor = self._arguments["mask_function"](zero, zero, sent(queries, home), sent(keys, home))
        return sent(allowed, device)

    def over(self, packed_batch: PackedBatch, device: torch.device) -> list[tuple[Tensor | None, Any]]:
        """For each span, the indices of its keys (None: its own tokens) and its boolean mask (None: causal).

        A long span gets a function from some of its tokens to their rows of the mask.
        """
        if device not in self._spans:
            self._spans[device] = [
                (None if span.keys is None else sent(span.keys, device), self._sees(span, device))
                for span in packed_batch.spans
            ]
        return self._spans[device]

    def _sees(self, span: Span, device: torch.device) -> Tensor | Callable[[slice], Tensor] | None:
        earlier = len(span.key_positions) - len(span.positions)

        def rows(tokens: slice) -> Tensor:
            """The model's mask applies to positions within a sequence, not within the packed row."""
            return self.between(span.positions[tokens, None], span.key_positions[None, : earlier + tokens.stop], device)

        if span.sees is not None:
            return sent(span.sees, device) & (self.is_plain or rows(slice(len(span.positions))))
        if self.is_plain and not earlier:
            return None
        return rows if len(span.positions) > LONG_SPAN else rows(slice(len(span.positions)))


def use_shared_attention(model: compat.Model) -> None:
    compat.register_attention(attend, Mask)
    compat.use_attention(model, compat.ATTENTION)
    for module in compat.latent_attentions(model):
        compat.wrap_latent_expansion(module, unless_stand_ins)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    packed_batch: PackedBatch | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, tokens, size] to [rows, tokens, heads, size]. `s_aux` is transformers' name for sinks."""
    for name, setting in others.items():
        if setting is not None and name not in _HARMLESS:
            raise NotImplementedError(f"attention has the unknown argument {name}")
    if softcap is not None and s_aux is not None:
        raise NotImplementedError("attention has both a soft cap and sinks")
    settings = AttentionSettings(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout, s_aux)
    if layer := getattr(key, "layer", None):
        settings = settings._replace(bias=position_bias)
        if isinstance(layer.view.slots, Prefill):
            query = query.to(value.dtype)
            return softmax.over_parts(query, _parts(module, layer, query, value, attention_mask, settings), s_aux), None
        step = partial(_step, layer, attention_mask, settings)
        if compat.is_latent_attention(module):
            return latent_step(module, query[:, :, 0], key.shape[3] + value.shape[3], step)[:, None], None
        return step(query[:, :, 0], value.shape[3])[:, None], None
    # Under autocast, rotary embeddings promote queries and keys to float32.
    query, key, value = (sent(each, query.device).to(value.dtype) for each in (query, key, value))
    if packed_batch is not None:
        assert attention_mask is not None and position_bias is None
        whole = partial(_over_packed_batch, attention_mask, packed_batch, settings)
        return in_place_of_attention.get()(whole, query, key, value), None
    sees = None if attention_mask is None else attention_mask.dense(query.device)
    if attention_mask is not None:
        is_causal = attention_mask.causal
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    causal = bool(is_causal) and sees is None and query.shape[2] > 1
    settings = settings._replace(sees=sees, causal=causal, bias=position_bias)
    return softmax_attention(query, key, value, settings).contiguous(), None


def _step(layer: PagedLayer, mask: Mask | None, settings: AttentionSettings, query: Tensor, value_size: int) -> Tensor:
    """The query goes to the keys and values, which may have spilled, or be those of a block on another device."""
    mask, bias = (None, None) if layer.view.is_source else (mask, settings.bias)
    there = query.to(layer.stored.device)
    made, kind = layer.view.attentions, (mask, there.device)
    if kind not in made or made[kind][0] is not bias:
        assert isinstance(layer.view.slots, SlotLookup)
        slots, lookup = layer.view.slots, layer.view.slots.on(there.device)
        sees = None if mask is None or mask.is_plain else mask.between(*slots.positions, there.device)[:, None]
        made[kind] = bias, StepAttention(lookup, additive(sees, None if bias is None else _tiled(bias, lookup), there))
    out = made[kind][1](there, layer.stored, value_size, settings.scale, settings.softcap, settings.sinks)
    layer.view.pool.drop_pages(layer.name)
    return out.to(query.device)


def _parts(
    module: Any, layer: PagedLayer, query: Tensor, value: Tensor, mask: Mask | None, settings: AttentionSettings
) -> Iterator[softmax.Part]:
    """Many queries share each part of a long prompt, so the parts come to them. They are its last tokens'."""
    view, bias, device = layer.view, settings.bias, query.device
    assert mask is not None and isinstance(view.slots, Prefill) and view.slots.seen is not None
    seen, oldest = view.slots.seen, max(view.past - (view.pool.window or view.past), 0)
    end = seen.shape[1]
    queries = torch.arange(first := end - query.shape[2], end)[:, None]
    for start, stop in pairwise([*range(oldest, view.past, view.shape.seen), view.past, end]):
        found = layer.read(seen[:, start:stop], query.new_empty(0, 0, 0, value.shape[3]))
        keys, values = module.expand_kv(*found) if compat.is_latent_attention(module) else found
        if mask.is_plain and bias is None and (stop < end or start == first):
            yield keys, values, settings._replace(causal=stop == end)
        else:
            sees = mask.between(queries, torch.arange(start, stop)[None], device)
            yield keys, values, settings._replace(sees=sees, bias=None if bias is None else bias[..., start:stop])


def _tiled(bias: Tensor, lookup: SlotLookup) -> Tensor:
    """The model gives each query a bias as if it ended the longest row, so keys are matched by their distance."""
    queries, keys = lookup.positions
    by_key, columns = bias[:, :, 0].to(keys.device).mT, keys - queries + (lookup.length - 1)
    return (by_key[0][columns] if len(bias) == 1 else by_key[lookup.owners[:, None], columns]).mT


def _over_packed_batch(
    mask: Mask, packed_batch: PackedBatch, settings: AttentionSettings, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    plain = not settings.dropout and settings.softcap is None and settings.sinks is None
    if plain and takes_varlen(query, value) and mask.is_plain and (varlen := mask.varlen(packed_batch, query.device)):
        order, *lengths = varlen
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        key, value = (each if order is None else each.index_select(0, order) for each in (key, value))
        return varlen_attention(query, key, value, *lengths, scale=settings.scale)[None]
    sizes = [len(span.positions) for span in packed_batch.spans]
    key_sizes = [span.own_keys for span in packed_batch.spans]
    parts = ((query, sizes), (key, key_sizes), (value, key_sizes))
    own = zip(*(each.split(lengths, 2) if sizes[1:] else (each,) for each, lengths in parts), strict=True)
    outputs = []
    for (queries, keys, values), (seen, sees) in zip(own, mask.over(packed_batch, query.device), strict=True):
        if seen is not None:
            keys, values = key.index_select(2, seen), value.index_select(2, seen)
        if callable(sees):
            outputs.append(softmax.under_long_mask(queries, keys, values, sees, settings))
        else:
            outputs.append(softmax_attention(queries, keys, values, settings._replace(sees=sees, causal=sees is None)))
    return torch.cat(outputs, 1) if outputs[1:] else outputs[0].contiguous()
