"""Loads a model's tokenizer, and refuses the empty one that transformers makes when there are no files."""

import copy
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoTokenizer

from shardwise import compat
from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.folder import ModelFolder
from shardwise.model.languages import has_language_codes

logger = logging.getLogger(__name__)

# The smaller Cerebras-GPT sizes were published without one. Both of these have their vocabulary.
_CEREBRAS = re.compile(r"cerebras[-_]gpt", re.IGNORECASE)
_CEREBRAS_STAND_INS = ("cerebras/Cerebras-GPT-13B", "openai-community/gpt2")
_PROBE = " The  tide's in:\n\t12345 boats, CAFÉ naïve 港 ⛵!"
_SETTINGS = ("padding_side", "truncation_side", "model_max_length", "clean_up_tokenization_spaces")
_LOADED = "_shardwise_loaded"
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_VOCABULARY_FILES = (
    *("config.json", "tokenizer*.json", "tokenizer.model*", "tekken.json", "*vocab*.json", "vocab.txt", "merges.txt"),
    *("*piece*.model", "spm*.model", "tiktoken.model", "*.tiktoken", "*.spm", _NAMED_TEMPLATES),
)


class NoTokenizer(ShardwiseError):
    """The folder's files make no tokenizer. A failure of the hub is a plain ShardwiseError."""


@dataclass(frozen=True)
class TokenizerState:
    """What can be changed in a tokenizer once it is loaded, in the form that its files have."""

    added: dict[int, dict[str, Any]]
    special: dict[str, str]
    other_special: list[str]
    template: Any
    settings: dict[str, Any]
    probe: list[int]
    """The ids of a varied text, which show a change to the rules for splitting it."""
    folder: ModelFolder | None = field(compare=False)
    """Where the tokenizer was loaded from, if this is the state that it had there."""


def state_of(tokenizer: Tokenizer, folder: ModelFolder | None = None) -> TokenizerState:
    languages = ("src_lang", "tgt_lang") if has_language_codes(tokenizer) else ()
    try:
        probe = tokenizer.encode(_PROBE, verbose=False)
    except Exception:  # how the tokenizers library reports a word that a vocabulary with no unknown token lacks
        probe = tokenizer.encode("")
    return TokenizerState(
        {index: token.__getstate__() for index, token in sorted(tokenizer.added_tokens_decoder.items())},
        dict(tokenizer.special_tokens_map),
        list(map(str, tokenizer.extra_special_tokens)),
        copy.copy(tokenizer.chat_template),
        {name: getattr(tokenizer, name) for name in (*_SETTINGS, *languages)},
        list(probe),
        folder,
    )


def as_loaded(tokenizer: Tokenizer) -> TokenizerState | None:
    """The state that this tokenizer had in its folder. None for one that the caller made."""
    return vars(tokenizer).get(_LOADED)


def load_tokenizer(folder: ModelFolder, trust_remote_code: bool = False) -> Tokenizer:
    try:
        return own_tokenizer(folder, trust_remote_code)
    except NoTokenizer:
        for stand_in in _CEREBRAS_STAND_INS if _CEREBRAS.search(folder.name) else ():
            with suppress(ShardwiseError):
                tokenizer = own_tokenizer(ModelFolder(stand_in), trust_remote_code=False)
                logger.warning("%s has no tokenizer, so it uses that of %s.", folder.name, stand_in)
                return tokenizer
        raise


def own_tokenizer(folder: ModelFolder, trust_remote_code: bool) -> Tokenizer:
    """The tokenizer in this folder, and no stand-in."""
    # transformers takes a file that the hub fails to give for one that is missing, so they are fetched here first.
    folder.download([*_SETTINGS_FILES, *_VOCABULARY_FILES, *(["*.py"] if trust_remote_code else [])])
    for filename in _SETTINGS_FILES:
        folder.find(filename)  # for a hub that gives no list of files, or is offline with one of these not cached
    name, remedy = folder.name, "Name a folder or hub model that has one with --tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=folder.commit, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise NoTokenizer(f"{name} has no usable tokenizer ({first_line(error)}).\n{remedy}") from error
    # Without any files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise NoTokenizer(f"{name} has no tokenizer files.\n{remedy}")
    # transformers leaves the named templates out when it is offline, or the hub fails to list them.
    paths = () if folder.is_local else folder.hub.snapshot.glob(_NAMED_TEMPLATES)
    if named := {path.stem: path.read_text(encoding="utf-8") for path in paths}:
        found = tokenizer.chat_template
        tokenizer.chat_template = ({"default": found} if isinstance(found, str) else found or {}) | named
    compat.attach(tokenizer, **{_LOADED: state_of(tokenizer, folder)})
    return tokenizer
