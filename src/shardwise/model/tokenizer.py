"""Loads a model's tokenizer, and refuses the empty one that transformers makes when there are no files."""

import copy
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from shardwise.errors import ShardwiseError, first_line
from shardwise.files.folder import ModelFolder
from shardwise.hf_internals import Tokenizer

logger = logging.getLogger(__name__)

# The smaller Cerebras-GPT sizes were published without one. Both of these have their vocabulary.
_CEREBRAS = re.compile(r"cerebras[-_]gpt", re.IGNORECASE)
_CEREBRAS_STAND_INS = ("cerebras/Cerebras-GPT-13B", "openai-community/gpt2")
_PROBE = " The  tide's in:\n\t12345 boats, CAFÉ naïve 港 ⛵!"
_SETTINGS = ("padding_side", "truncation_side", "model_max_length", "clean_up_tokenization_spaces")
_LOADED = "_shardwise_loaded"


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


@dataclass(frozen=True)
class Loaded:
    folder: ModelFolder
    state: TokenizerState


def state_of(tokenizer: Tokenizer) -> TokenizerState:
    return TokenizerState(
        {index: token.__getstate__() for index, token in sorted(tokenizer.added_tokens_decoder.items())},
        dict(tokenizer.special_tokens_map),
        list(map(str, tokenizer.extra_special_tokens)),
        copy.copy(tokenizer.chat_template),
        {name: getattr(tokenizer, name) for name in _SETTINGS},
        _probe(tokenizer),
    )


def _probe(tokenizer: Tokenizer) -> list[int]:
    try:
        return list(tokenizer.encode(_PROBE, verbose=False))
    except Exception:  # how the tokenizers library reports a word that a vocabulary with no unknown token lacks
        return list(tokenizer.encode(""))


def as_loaded(tokenizer: Tokenizer) -> Loaded | None:
    """The folder that this tokenizer is from, and its state there. None for one that the caller made."""
    return vars(tokenizer).get(_LOADED)


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    try:
        return own_tokenizer(name, revision, trust_remote_code)
    except ShardwiseError:
        for stand_in in _CEREBRAS_STAND_INS if _CEREBRAS.search(name) else ():
            with suppress(ShardwiseError):
                tokenizer = own_tokenizer(stand_in, None, trust_remote_code=False)
                logger.warning("%s has no tokenizer, so it uses that of %s.", name, stand_in)
                return tokenizer
        raise


def own_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Tokenizer:
    """The tokenizer in this folder, and no stand-in."""
    remedy = "Name a folder or hub model that has one with --tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ShardwiseError(f"{name} has no usable tokenizer ({first_line(error)}).\n{remedy}") from error
    # Without any files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ShardwiseError(f"{name} has no tokenizer files.\n{remedy}")
    vars(tokenizer)[_LOADED] = Loaded(ModelFolder(name, revision), state_of(tokenizer))
    return tokenizer
