"""Finds from its modules what each block of a decoder keeps between decoding steps."""

from dataclasses import dataclass

from torch import nn

from shardwise import compat
from shardwise.compat import Model
from shardwise.model.structure import Structure
from shardwise.runtime.layers.attention.softmax import QUERY_BLOCK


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


def windows_of(model: Model, layers: list[object]) -> list[int]:
    """Under LongRoPE a prompt is read again, and its beams share that reading only if none of it has been freed."""
    sees_all = model.config.model_type in compat.FAMILIES["window_only_in_cache"]
    return [0 if sees_all or compat.drops_cache_for_long_rope(model) else compat.window_of(layer) for layer in layers]


def cache_sizes(model: Model, structure: Structure) -> dict[str, BlockCache]:
    """Maps the name of each block's module to its sizes."""
    names = {name for unit in structure.blocks if not structure.in_encoder(unit) for name in unit.modules}
    blocks = {name: module for name, module in model.named_modules(remove_duplicate=False) if name in names}
    if structure.is_encoder_decoder:
        return dict.fromkeys(blocks, BlockCache(structure.key_value_width, attending=2 * structure.width))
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
    return sizes


def _latent(attentions: list[nn.Module], state: int) -> BlockCache:
    cached, keys = zip(*map(compat.latent_sizes, attentions), strict=True)
    up = compat.latent_projection(attentions[0])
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
