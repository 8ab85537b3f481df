"""Makes a config small, and keeps every setting that decides what the model computes.

Each family has its own names for the same sizes. One that is not known here stays as it is.
"""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from shardwise.compat.aliases import Config
from shardwise.compat.patching import set_attributes

_HEADS, _HEAD_SIZE = 4, 16
_WIDTH = _HEADS * _HEAD_SIZE
_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_SIZES = [(re.compile("|".join(each["names"])), each["size"]) for each in _TABLE["sizes"]]
_VOCABULARY = re.compile(r"(decoder_|src_|tgt_|unpadded_|output_)?vocab_size(_per_layer_input)?")
_KEY_HEADS = re.compile(r"(key_value|kv|key)_heads|num_query_groups")
_DEPTH = re.compile(r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks")
_OF_TEXT = re.compile(r"(text|thinker|attn|ffn|patcher|global)_config|(en|de)coder")
_BLOCK_NUMBERS = ("moe_layers", "mlp_only_layers", "full_attn_idxs", "hybrid_layer_ids", "cross_attention_layers")


def text_configs(config: Config) -> Iterator[Config]:
    """This config, and those inside it that are not a tower's."""
    yield config
    for name, part in vars(config).items():
        if isinstance(part, transformers.PreTrainedConfig) and (_OF_TEXT.fullmatch(name) or config.model_type == "blt"):
            yield from text_configs(part)


def narrow_config(config: Config, vocabulary: int) -> None:
    """Changes the widths of one config, and not of those inside it."""
    old = dict(vars(config))
    set_attributes(config, _narrowed(old, old, vocabulary))
    if layers := _per_layer_settings(config):
        config.per_layer_config = {at: each | _narrowed(each, old | each, vocabulary) for at, each in layers.items()}
    rope = old.get("rope_parameters") or {}
    for settings in [each for each in rope.values() if isinstance(each, dict)] or [rope] * bool(rope):
        _narrow_rope(config, settings)


def _narrowed(settings: dict[str, Any], old: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    new: dict[str, Any] = {}
    for name, value in settings.items():
        size = vocabulary if _VOCABULARY.fullmatch(name) else _size_for(name, old)
        if size and type(value) is int and value > 0:
            new[name] = size
        elif size and isinstance(value, list) and all(type(each) is int for each in value):
            new[name] = [size] * len(value)
    return new


def _size_for(name: str, old: dict[str, Any]) -> int | None:
    """Sizes that are equal stay equal, and the chief ones that differ still differ."""
    value = old[name]
    if _KEY_HEADS.search(name):
        heads = old.get("linear_num_value_heads" if name.startswith("linear") else "num_attention_heads")
        return _HEADS if value == heads else _HEADS // 2
    if name.endswith("head_dim") and old.get("qk_nope_head_dim") and "index" not in name:  # latent attention
        whole = old["qk_nope_head_dim"] + (old.get("qk_rope_head_dim") or 0)
        if value == whole and name.endswith(("qk_head_dim", "v_head_dim")) | (name == "head_dim"):
            return _HEAD_SIZE * (1 + bool(old.get("qk_rope_head_dim")))
    if name == "v_head_dim" and not old.get("qk_nope_head_dim") and value != old.get("head_dim"):
        return _HEAD_SIZE // 2
    if name == "attention_hidden_size" and value:  # Zamba attends to the hidden states and embeddings, side by side
        return int(_WIDTH * value // old["hidden_size"])
    if name == "attention_head_dim":
        return 2 * _HEAD_SIZE
    return next((size for pattern, size in _SIZES if pattern.fullmatch(name)), None)


def _narrow_rope(config: Config, rope: dict[str, Any]) -> None:
    """Some settings have an entry for each pair of a head's rotated dimensions."""
    pairs = int((vars(config).get("head_dim") or _HEAD_SIZE) * (rope.get("partial_rotary_factor") or 1)) // 2
    for name in ("short_factor", "long_factor"):
        if factors := rope.get(name):
            rope[name] = [factors[at * len(factors) // pairs] for at in range(pairs)]
    if "mrope_section" in (*rope, *(getattr(config, "ignore_keys_at_rope_validation", None) or ())):
        axes = len(rope.get("mrope_section") or "thw")
        rope["mrope_section"] = [pairs // axes] * (axes - 1) + [pairs - pairs // axes * (axes - 1)]


def _per_layer_settings(config: Config) -> dict[int, dict[str, Any]]:
    spec = vars(config).get("_heterogeneity_spec")
    return {} if spec is None else dict(spec.per_layer_overrides)


def _per_block_lists(config: Config) -> dict[str, Sequence[Any]]:
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list | tuple)}
    depth = getattr(config, "num_hidden_layers", None)
    return {name: each for name, each in lists.items() if len(each) == depth and name not in _BLOCK_NUMBERS}


def block_settings(config: Config) -> list[str]:
    """What the config's lists say about each block, in a form that can be compared."""
    lists, own = _per_block_lists(config).values(), _per_layer_settings(config)
    numbered = [vars(config).get(name) or () for name in _BLOCK_NUMBERS]
    return [
        repr([own.get(at), *(each[at] for each in lists), *(at in each for each in numbered)])
        for at in range(getattr(config, "num_hidden_layers", None) or 0)
    ]


def keep_blocks(config: Config, kept: Sequence[int]) -> None:
    """Changes one config to have only these of its blocks."""
    old, own = dict(vars(config)), _per_layer_settings(config)
    if shared := old.get("num_kv_shared_layers"):  # these are the last ones
        config.num_kv_shared_layers = sum(at >= config.num_hidden_layers - shared for at in kept)
    for name, values in _per_block_lists(config).items():
        set_attributes(config, {name: type(values)([values[at % len(values)] for at in kept])})  # type: ignore[call-arg]
    for name, value in old.items():
        if name in _BLOCK_NUMBERS and value:
            set_attributes(config, {name: [new for new, at in enumerate(kept) if at in value]})
        elif _DEPTH.fullmatch(name) and type(value) is int:
            set_attributes(config, {name: min(value, len(kept))})
    if own:
        config.per_layer_config = {new: own[at] for new, at in enumerate(kept) if at in own}
