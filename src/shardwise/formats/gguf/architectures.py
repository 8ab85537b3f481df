"""Makes a transformers config from a GGUF file's metadata, and the reverse, by the table in architectures.toml."""

import json
import logging
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig

from shardwise.compat import Config
from shardwise.errors import ShardwiseError, first_line, some_of
from shardwise.formats.gguf import rules
from shardwise.formats.gguf.header import Contents
from shardwise.formats.gguf.metadata import Metadata

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    """One of transformers' models, as these GGUF architectures store it."""

    architectures: Sequence[str]
    model_type: str
    when: Any = True
    """This setting tells the variant from those of its architecture that are listed after it."""
    shared: Sequence[str] = ()
    """It takes the settings of these shared tables, `without` some. Its own `settings` override them."""
    without: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    more: str | None = None
    """This function of rules.py gives several more settings at once."""
    order: str | None = None
    """How the converter reorders its rows, by the name that tensors.py has for that."""
    shifts_norms: bool = False
    """Whether its norms multiply by 1 + weight. The file then has that sum."""
    requires: Mapping[str, Any] = field(default_factory=dict)
    """A file may leave these keys out, and transformers' model cannot follow any other value."""
    implied: Sequence[str] = ()
    """Keys that begin like this only repeat what the settings say, or are written and never used."""
    exports: Sequence[str] = ()
    """The model types that are written as its first architecture."""
    tied: bool | None = None
    """Whether llama.cpp takes the embedding as the head, if it has no choice."""

    def stated(self) -> rules.Settings:
        """Returns all its settings, in the forms that the table has."""
        shared = {name: each for table in self.shared for name, each in _TABLE["shared"][table].items()}
        return {name: each for name, each in {**shared, **self.settings}.items() if name not in self.without}


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_VARIANTS = [Variant(**each) for each in _TABLE["variants"]]
ARCHITECTURES = sorted({name for variant in _VARIANTS for name in variant.architectures})
EXPORTED = {model_type: variant for variant in _VARIANTS for model_type in variant.exports}


def config_of(contents: Contents, token_ids: rules.Settings) -> tuple[Config, Variant]:
    architecture, tensors = contents.metadata.get("general.architecture"), contents.tensors
    if architecture not in ARCHITECTURES:
        raise ShardwiseError(
            f"{contents.name} has the architecture {architecture}, which cannot be read from GGUF.\n"
            f"Use the checkpoint that it was made from. Those that can be read are {', '.join(ARCHITECTURES)}."
        )
    keys = Metadata(contents.name, contents.metadata, f"{architecture}.", tensors)
    if "token_embd.weight" not in tensors:
        raise ShardwiseError(f"{contents.name} lacks token_embd.weight. Give a GGUF file that holds a whole model.")
    if keys.get("pooling_type", int, 0) or not keys.get("attention.causal", bool, True):
        raise ShardwiseError(f"{contents.name} is a model for embeddings or ranking. Give one that generates text.")
    if keys.size("block_count") > min(len(tensors), rules.MOST_BLOCKS):
        raise keys.invalid("block_count", f"is {keys.size('block_count')}, and there are {len(tensors)} tensors")
    variant = next(each for each in _VARIANTS if architecture in each.architectures and _value(each.when, keys))
    for key, needed in variant.requires.items():
        if (found := keys.get(key, type(needed), needed)) != needed:
            raise keys.invalid(key, f"is {found}, and a {variant.model_type} model needs {needed}")
    settings = {name: _value(each, keys) for name, each in variant.stated().items()}
    settings |= getattr(rules, variant.more)(keys) if variant.more else {}
    if unread := keys.unread((*_TABLE["implied"], *variant.implied)):
        logger.warning("%s in %s has no effect on a %s model.", some_of(unread), contents.name, architecture)
    rows = {"vocab_size": tensors["token_embd.weight"].shape[0], "tie_word_embeddings": "output.weight" not in tensors}
    try:
        return AutoConfig.for_model(variant.model_type, **rows | token_ids | settings), variant
    except Exception as error:  # configs validate themselves, with errors of many classes
        raise keys.invalid("*", f"is refused by transformers ({first_line(error)})") from error


def _value(setting: Any, keys: Metadata) -> Any:
    """Reads a setting in one of the forms that architectures.toml lists."""
    match setting:
        case str(key):
            return keys.size(key)
        case {"key": key, "default": default} if not keys.is_set(key):
            return _value(default, keys)
        case {"key": key, "optional": True} if not keys.is_set(key):
            return None
        case {"key": key, "kind": "float" | "bool" as kind}:
            return keys.get(key, float if kind == "float" else bool)
        case {"key": key}:
            return keys.size(key)
        case {"has": endings}:
            return any(key.endswith(tuple(endings)) for key in keys.tensors)
        case {"rule": name}:
            arguments = {key: each for key, each in setting.items() if key != "rule"}
            return getattr(rules, name)(keys, **arguments)
    return setting


def metadata_of(config: Config, variant: Variant) -> rules.Settings:
    """Gives each key that a setting is read from that setting's value."""
    found = {**variant.requires, **rules.keys_for(config)}
    for name, setting in variant.stated().items():
        match setting, getattr(config, name, None):
            case {"key": key, "kind": "float"}, int(value) | float(value):
                found[key] = float(value)
            case str(key) | {"key": key}, int(value):
                found[key] = value
    return {f"{variant.architectures[0]}.{key}": value for key, value in found.items()}


def lost_settings(config: Config, contents: Contents) -> list[str]:
    """Names the settings that change the model's answers, and that would be read back from `contents` as others."""
    ours, read = _comparable(config), _comparable(config_of(contents, {})[0])
    return [name for name in type(config)().to_dict() if ours.get(name) != read.get(name)]


def _comparable(config: Config) -> Any:
    def essential(settings: rules.Settings) -> rules.Settings:
        return {key: each for key, each in settings.items() if each and not re.search(_TABLE["harmless"], key)}

    text = re.sub(r'"gelu\w*"', '"gelu"', config.to_json_string(use_diff=False))  # llama.cpp approximates them all
    return json.loads(text, parse_float=np.float32, object_hook=essential)
