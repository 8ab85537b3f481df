"""Loads a model's tokenizer, and refuses the empty one that transformers makes when there are no files."""

import logging
import re
from contextlib import suppress

from transformers import AutoTokenizer

from shardwise.errors import ShardwiseError, first_line
from shardwise.hf_internals import Tokenizer

logger = logging.getLogger(__name__)

# The smaller Cerebras-GPT sizes were published without one. Both of these have their vocabulary.
_CEREBRAS = re.compile(r"cerebras[-_]gpt", re.IGNORECASE)
_CEREBRAS_STAND_INS = ("cerebras/Cerebras-GPT-13B", "openai-community/gpt2")


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    try:
        return _load(name, revision, trust_remote_code)
    except ShardwiseError:
        for stand_in in _CEREBRAS_STAND_INS if _CEREBRAS.search(name) else ():
            with suppress(ShardwiseError):
                tokenizer = _load(stand_in, None, trust_remote_code=False)
                logger.warning("%s has no tokenizer, so it uses that of %s.", name, stand_in)
                return tokenizer
        raise


def _load(name: str, revision: str | None, trust_remote_code: bool) -> Tokenizer:
    remedy = "Name a folder or hub model that has one with --tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ShardwiseError(f"{name} has no usable tokenizer ({first_line(error)}).\n{remedy}") from error
    # Without any files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ShardwiseError(f"{name} has no tokenizer files.\n{remedy}")
    return tokenizer
