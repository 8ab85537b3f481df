"""The config.json of an export: the base's own, with what we changed.

transformers renames settings as it loads them, such as `rope_theta` and `rotary_pct`. Other tools, and earlier
versions of transformers, miss the new names and silently take their defaults.
"""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise import compat
from shardwise.compat import Config
from shardwise.model.quantise import config_entry, scheme_in
from shardwise.model.save_dtypes import SaveDtype, declared_dtype
from shardwise.model.spec import ModelSpec

Settings = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_ABOUT_THE_BASES_FILES = ("quantization_config", "compression_config", "transformers_weights", "_name_or_path")
_ROPE_KEYS, _NEOX_ROPE_KEYS = ("rope_theta", "partial_rotary_factor"), ("rotary_emb_base", "rotary_pct")


def config_settings(spec: ModelSpec, dtype: SaveDtype, *, packed: bool, end_token: int | None = None) -> Settings:
    """`end_token` is for an adapter, which keeps its new end token in its tokenizer and has no config.json."""
    model, config = spec.skeleton(), copy.deepcopy(spec.config)
    dtype_name = str(declared_dtype(spec, dtype, packed=packed)).removeprefix("torch.")
    if hasattr(config, "use_cache"):
        config.use_cache = True
    if end_token is not None:
        config.eos_token_id = end_token
    head = model.get_output_embeddings().weight
    untied = sum(each is head for _, each in model.named_parameters(remove_duplicate=False)) == 1
    if untied and not getattr(config, "scale_decoder_outputs", False):  # for T5, "untied" also means "unscaled"
        for part in (config, config.get_text_config(decoder=True) if config.sub_configs else config):
            part.tie_word_embeddings = False
    if spec.origin is None:
        config.architectures = [spec.model_class.__name__]
        settings = json.loads(config.to_json_string())
    else:
        settings = copy.deepcopy(dict(spec.origin.settings))
        before, after = (json.loads(each.to_json_string(use_diff=False)) for each in (spec.origin.config, config))
        _apply_changes(settings, before, after)
        settings["architectures"] = settings.get("architectures") or [spec.model_class.__name__]
    if not any(key in settings for key in _DTYPE_KEYS):
        settings |= dict.fromkeys(_DTYPE_KEYS)
    for part, part_config in _parts(settings, config):
        for key in _ABOUT_THE_BASES_FILES:
            part.pop(key, None)
        part |= {key: dtype_name for key in _DTYPE_KEYS if key in part} | _earlier_rope_names(part, part_config)
    if packed and (scheme := scheme_in(spec)):
        settings["quantization_config"] = config_entry(scheme, model, spec.sources, dtype_name)
    return dict(settings)


def _apply_changes(settings: Settings, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        is_nested = isinstance(value, dict) and isinstance(before.get(key), dict)
        if is_nested and isinstance(settings.get(key), dict):
            _apply_changes(settings[key], before[key], value)
        elif is_nested and key == "text_config" and "vocab_size" in settings:  # some wrappers keep these at the top
            _apply_changes(settings, before[key], value)
        else:
            settings[key] = value


def _parts(settings: Settings, config: Config) -> Iterator[tuple[Settings, Config]]:
    """The whole, and each nested config, such as a wrapper's `text_config`."""
    yield settings, config
    for name in config.sub_configs:
        if isinstance(settings.get(name), dict) and getattr(config, name, None) is not None:
            yield from _parts(settings[name], getattr(config, name))


def _earlier_rope_names(settings: Settings, config: Config) -> Settings:
    """`rope_parameters` under the names of transformers 4, for a model that came without them, as from GGUF."""
    rope, kind = dict(settings.get("rope_parameters") or {}), config.model_type
    earlier: Settings = {}
    if kind.startswith("gemma3") and rope.get("sliding_attention") and rope.get("full_attention"):
        earlier["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        rope = dict(rope["full_attention"])
    theta, share = _NEOX_ROPE_KEYS if kind.startswith("gpt_neox") else _ROPE_KEYS
    if "rope_theta" not in rope or theta in settings:
        return {}
    earlier |= {theta: rope.pop("rope_theta"), share: rope.pop("partial_rotary_factor", None)}
    if rope.get("rope_type", "default") != "default":
        earlier["rope_scaling"] = rope
    earlier = {key: value for key, value in earlier.items() if value is not None and settings.get(key) is None}
    # Some config classes give these names another meaning, and transformers 5 must read what it did before.
    read = [compat.config_from_json(type(config), each) for each in (settings, settings | earlier)]
    before, after = (getattr(each, "rope_parameters", None) for each in read)
    return earlier if before == after else {}
