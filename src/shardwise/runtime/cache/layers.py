"""Finds what each block of a decoder caches, and builds the cache object that the model is given for one pass."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache

from shardwise import compat
from shardwise.compat import Model
from shardwise.machine.capabilities import sent
from shardwise.model.structure import Structure
from shardwise.runtime.layers.attention.softmax import QUERY_BLOCK
from shardwise.runtime.layers.kv_cache import PagedLayer, PoolView
from shardwise.runtime.layers.slot_pool import SlotPool


class StateView:
    """Lends the rows' recurrent state to one block at a time. Each row reads one slot, and writes it or another."""

    def __init__(self, pool: SlotPool, read: Tensor | None, written: Tensor) -> None:
        """`read` is None if the rows have no state yet."""
        self._pool, self.read, self._written = pool, read, written
        self._open: weakref.ref[_StateLayer] | None = None
        self._stored: set[int] = set()

    def open(self, layer: "_StateLayer") -> None:
        if self._open and self._open() is layer:
            return
        self.close()
        self._open, prefix = weakref.ref(layer), f"{layer.index}."
        if (slots := self._written if layer.index in self._stored else self.read) is not None:
            for name, old in list(self._pool.tensors.items()):
                if name.startswith(prefix):
                    stored = self._pool.tensor(name, old.shape[1:], old.dtype, layer.home() or old.device)
                    compat.set_state(layer, name.removeprefix(prefix), stored[sent(slots, stored.device)])

    def close(self) -> None:
        """Stores the state of the block that has it. A pass ends with this."""
        if self._open and (layer := self._open()) is not None:
            for name, state in compat.taken_states(layer):
                self._pool.tensor(f"{layer.index}.{name}", state.shape[1:], state.dtype, state.device)
                self._pool.write(f"{layer.index}.{name}", self._written, state)
            self._stored.add(layer.index)
            self._open = None


class _StateLayer(compat.StateLayer):  # type: ignore[misc]
    def __init__(self, like: Any, states: StateView, index: int, convolution: nn.Module | None, past: int) -> None:
        compat.start_state_layer(self, like, continues=states.read is not None)
        self._states, self.index, self._convolution, self._past = states, index, convolution, past

    def __getattribute__(self, name: str) -> Any:
        if name in compat.STATE_ATTRIBUTES:
            self._states.open(self)
        return super().__getattribute__(name)

    def home(self) -> torch.device | None:
        """A block may have moved since it stored its state."""
        return None if self._convolution is None else next(self._convolution.parameters()).device

    def get_seq_length(self) -> int:
        return self._past


class _HybridLayer(PagedLayer, _StateLayer):
    """Serves a block that has both attention and a recurrent mixer."""

    def __init__(self, view: PoolView, index: int, *state: Any) -> None:
        PagedLayer.__init__(self, view, index)
        _StateLayer.__init__(self, *state)

    lazy_initialization = compat.StateLayer.lazy_initialization


class CacheLayers:
    """Knows what each of a model's blocks caches."""

    def __init__(self, model: compat.Model) -> None:
        self._own = [] if model.config.is_encoder_decoder else compat.cache_layers(model.config)
        self._windows = windows_of(model, self._own)
        self._convolutions, self._argument = compat.mixer_convolutions(model), str(compat.cache_argument(model))
        self.windows = sorted({0, *self._windows})
        """Each length of sliding window has a pool. The first, 0, is for the layers that keep every token."""
        self.recurrent = any(map(compat.holds_state, self._own))
        self.attends = not self._own or any(map(compat.holds_keys, self._own))

    @contextmanager
    def for_pass(
        self, views: Sequence[PoolView], states: StateView | None, source: PoolView | None
    ) -> Iterator[dict[str, Any]]:
        """Yields the arguments that give the model its cache. Cross-attention uses other slots of the same tensors."""
        if source is None:
            cache = _growing([self._layer(index, views, states) for index in range(len(self._own))], views[0])
        else:
            cache = EncoderDecoderCache(_growing([], views[0]), _growing([], source))
            cache.is_updated = dict.fromkeys(range(len(source.pool.tensors)), bool(views[0].past))
        yield {self._argument: cache, "use_cache": True}
        if states is not None:
            states.close()

    def _layer(self, index: int, views: Sequence[PoolView], states: StateView | None) -> Any:
        own, view = self._own[index], views[self.windows.index(self._windows[index])]
        if states is None or not compat.holds_state(own):
            return PagedLayer(view, index) if compat.holds_keys(own) else own
        state = own, states, index, self._convolutions.get(index), view.past
        return _HybridLayer(view, index, *state) if compat.holds_keys(own) else _StateLayer(*state)


def _growing(layers: list[Any], view: PoolView) -> Cache:
    """Returns a cache with these layers, and as many more as the model asks for."""
    layers += [PagedLayer(view, index) for index in range(len(layers), max(len(view.pool.tensors), 1))]
    cache = Cache(layers=layers)
    cache.layer_class_to_replicate = lambda: PagedLayer(view, len(layers))
    return cache


@dataclass(frozen=True)
class BlockCache:
    """Holds the sizes of what one block caches, in numbers and not in bytes."""

    per_token: int
    """Counts its keys and values, or the latent that stands for them."""
    per_row: int = 0
    """Counts its recurrent state, which does not grow with the length."""
    attending: int = 0
    """Reading a prompt makes this many temporaries for each cached token, such as its keys for every head."""
    expansion: int = 0
    """Counts the matrix that expands a latent, which a decoding step needs whole."""
    window: int = 0
    """Its attention sees only this many tokens, unless this is 0."""
    layer: int = -1
    """This is its layer of the cache, or -1 if the layers cannot be matched to the blocks."""


def windows_of(model: Model, layers: list[object]) -> list[int]:
    """Under LongRoPE a prompt is read again, and its beams share that reading only if none of it has been freed."""
    sees_all = model.config.model_type in compat.FAMILIES["window_only_in_cache"]
    return [0 if sees_all or compat.drops_cache_for_long_rope(model) else compat.window_of(layer) for layer in layers]


def cache_sizes(model: Model, structure: Structure) -> dict[str, BlockCache]:
    """Maps the name of each block's module to its sizes."""
    names = {name for unit in structure.blocks if not structure.in_encoder(unit) for name in unit.modules}
    blocks = {name: module for name, module in model.named_modules(remove_duplicate=False) if name in names}
    if structure.is_encoder_decoder:
        each = BlockCache(structure.key_value_width, attending=2 * structure.width)
        return {name: replace(each, layer=index) for index, name in enumerate(blocks)}
    layers = compat.cache_layers_by_block(model.config, len(blocks))
    sizes = {}
    for (name, block), layer, window in zip(blocks.items(), layers, windows_of(model, layers), strict=True):
        attends = layer is None or compat.holds_keys(layer)
        state = compat.recurrent_state_size(block) if compat.holds_state(layer) else 0
        if attends and (latents := compat.latent_attentions(block)):
            sizes[name] = _latent(latents, state)
        else:
            width = _key_value_width(block) or structure.key_value_width
            sizes[name] = BlockCache(width * attends, state, _attending(block, structure) * attends, window=window)
        sizes[name] = replace(sizes[name], layer=-1 if layer is None else len(sizes) - 1)
    return sizes


def _latent(attentions: list[nn.Module], state: int) -> BlockCache:
    cached, keys = zip(*map(compat.latent_sizes, attentions), strict=True)
    up: Any = attentions[0].kv_b_proj
    # The projection's input and output, the keys, and the values padded to the keys' size.
    attending = up.in_features + up.out_features + 2 * max(keys)
    return BlockCache(sum(cached), state, attending, up.in_features * up.out_features)


def _outputs(block: nn.Module, name: str) -> list[int]:
    layers = (getattr(module, name, None) for module in block.modules())
    return [getattr(layer, "out_features", 0) for layer in layers if layer is not None]


def _key_value_width(block: nn.Module) -> int:
    """Returns 0 if its projections have other names. Some models make their values with the keys' projection."""
    keys = sum(_outputs(block, "k_proj"))
    return keys and keys + (sum(_outputs(block, "v_proj")) or keys)


def _attending(block: nn.Module, structure: Structure) -> int:
    """Grouped heads are repeated. Sinks copy the keys and values again, and a soft cap makes blocks of scores."""
    repeated = 2 * max([structure.width, *_outputs(block, "q_proj")])
    if any(getattr(module, "sinks", None) is not None for module in block.modules()):
        return 3 * repeated
    capped = any(getattr(module, "attn_logit_softcapping", None) for module in block.modules())
    return repeated + 3 * QUERY_BLOCK * structure.heads * capped
