"""What a model's forward takes, its cache's layers and recurrent state, and the parts of `generate` that we use."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from shardwise.compat.aliases import Config, Model
from shardwise.compat.patching import set_attributes

StateLayer: Any = cache_utils.LinearAttentionLayer
_STATES = "conv_states", "recurrent_states"
STATE_ATTRIBUTES = frozenset({*_STATES, *(f"is_{kind}_initialized" for kind in _STATES), "conv_kernel_size"})
"""A block reads one of these before it uses its state."""

# The attributes whose product is a mixer's state: of Mamba 1 and 2, a gated delta net, and Kimi's delta attention.
_STATE_SHAPES = (
    ("intermediate_size", "ssm_state_size"),
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "head_dim", "head_dim"),
)
_DELTA_NET_CHUNK = 64
_PLAIN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


@cache
def _arguments(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def accepts(model: Model, argument: str) -> bool:
    return argument in _arguments(type(model).forward)


def cache_argument(model: Model) -> str | None:
    """What this model calls its cache, in its arguments and its outputs."""
    return next((name for name in ("cache", "past_key_values", "cache_params") if accepts(model, name)), None)


def with_library_defaults(generation_config: Any) -> Any:
    filled = copy.deepcopy(generation_config)
    defaults = filled._get_default_generation_params()
    set_attributes(filled, {key: value for key, value in defaults.items() if getattr(filled, key, None) is None})
    return filled


def logits_processors(model: Model, config: Any, start: int, prompt: Tensor, ends: Sequence[int], given: Any) -> Any:
    """The processors that `generate` would use for one prompt whose decoder holds `start` tokens."""
    config._eos_token_tensor = torch.tensor(ends, device=prompt.device) if ends else None
    return model._get_logits_processor(
        config, input_ids_seq_length=start, encoder_input_ids=prompt, logits_processor=given, device=prompt.device
    )


def cache_layers(config: Config) -> list[Any]:
    """The empty layers of the model's own cache. There are none if it brings a cache class of its own."""
    with suppress(KeyError, AttributeError):
        return list(cache_utils.DynamicCache(config=config).layers)
    return []


def cache_layers_by_block(config: Config, blocks: int) -> list[Any]:
    """A cache layer for each block, or None for each if the cache's layers cannot be matched to blocks."""
    layers = cache_layers(config)
    reusing = getattr(config.get_text_config(), "num_kv_shared_layers", 0) or 0
    # transformers 5.17 leaves out the last blocks if they reuse earlier blocks' keys. They cache nothing.
    if len(layers) + reusing == blocks:
        layers += [object()] * reusing
    return layers if len(layers) == blocks else [None] * blocks


def has_plain_cache(config: Config) -> bool:
    """Whether keys, values and recurrent state are all that the model keeps between steps."""
    return {type(layer).__name__ for layer in cache_utils.DynamicCache(config=config).layers} <= _PLAIN_LAYERS


def holds_keys(layer: object) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin)


def holds_state(layer: object) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)


def window_of(layer: object) -> int:
    """Returns how many tokens a layer's attention sees, or 0 if it sees all."""
    return int(getattr(layer, "sliding_window", None) or 0)


def start_state_layer(layer: Any, like: Any, *, continues: bool) -> None:
    StateLayer.__init__(layer, number_of_states=like.number_of_states)
    layer.has_previous_state = dict.fromkeys(range(like.number_of_states), continues)
    layer.cumulative_length_linear = torch.zeros((), dtype=torch.long)  # A recorded step may change only what it made.


def set_state(layer: Any, name: str, state: Tensor) -> None:
    kind, index = name.split(".")
    getattr(layer, kind)[int(index)], getattr(layer, f"is_{kind}_initialized")[int(index)] = state, True
    layer.device = state.device
    if kind == "conv_states":
        layer.dtype, layer.conv_kernel_size[int(index)] = state.dtype, state.shape[-1]


def taken_states(layer: Any) -> Iterator[tuple[str, Tensor]]:
    """Removes a layer's states, and yields each with the name that `set_state` takes."""
    for kind in _STATES:
        for index, state in (kept := getattr(layer, kind)).items():
            if state is not None:
                kept[index] = None
                yield f"{kind}.{index}", state


def mixer_convolutions(model: Model) -> dict[int, nn.Conv1d]:
    """One convolution of each recurrent mixer, by the index of its layer in the cache."""
    mixers = (module for module in model.modules() if isinstance(getattr(module, "layer_idx", None), int))
    return {mixer.layer_idx: each for mixer in mixers for each in mixer.modules() if isinstance(each, nn.Conv1d)}


def recurrent_state_size(block: nn.Module) -> int:
    """How many numbers a block keeps for one row: its convolutions' last inputs, and its mixers' state."""
    total = sum(each.in_channels * each.kernel_size[0] for each in block.modules() if isinstance(each, nn.Conv1d))
    for mixer in block.modules():
        if any(name.endswith("A_log") for name, _ in mixer.named_parameters()):
            shapes = (names for names in _STATE_SHAPES if all(hasattr(mixer, name) for name in names))
            total += next((math.prod(getattr(mixer, name) for name in names) for names in shapes), 0)
    return int(total)


def scan_chunks(model: Model) -> list[int]:
    """Each recurrent mixer pads a row to a multiple of this many tokens, and takes the memory for all of them."""
    # The first Mamba has no chunks, and a delta net's size is not among its attributes.
    mixers = (module for module in model.modules() if hasattr(module, "A_log"))
    return [getattr(each, "chunk_size", 1 if hasattr(each, "ssm_state_size") else _DELTA_NET_CHUNK) for each in mixers]
