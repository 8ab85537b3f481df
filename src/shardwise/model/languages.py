"""The languages of translation models: their codes in the tokenizer, and the token that generation starts from."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.errors import ShardwiseError, did_you_mean, some_of
from shardwise.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_START_FROM_LAST_LABEL = ("mbart", "plbart")  # in training, their decoder begins with the target's last token


def has_language_codes(tokenizer: Tokenizer) -> bool:
    return hasattr(type(tokenizer), "set_tgt_lang_special_tokens")


def has_target_pieces(tokenizer: Tokenizer) -> bool:
    """Marian splits a target into other pieces than a source."""
    return "spm_target" in vars(tokenizer)


def translates(tokenizer: Tokenizer) -> bool:
    return has_language_codes(tokenizer) or has_target_pieces(tokenizer)


def _codes(tokenizer: Tokenizer) -> dict[str, int]:
    if codes := getattr(tokenizer, "lang_code_to_id", None):
        return dict(codes)
    named = set(tokenizer.special_tokens_map.values())
    return {token: index for token, index in tokenizer.get_added_vocab().items() if token not in named}


def _checked(tokenizer: Tokenizer, flag: str, code: str) -> str:
    if not has_language_codes(tokenizer):
        hint = " A multilingual Marian model takes its target's code, such as >>fra<<, at the start of each prompt."
        raise ShardwiseError(
            f"{flag} is for a tokenizer that has language codes, as those of NLLB, M2M100 and mBART do.\n"
            f"Leave it out.{hint if has_target_pieces(tokenizer) else ''}"
        )
    codes = _codes(tokenizer)
    if code not in codes and f"__{code}__" not in codes:  # some tokenizers add the underscores themselves
        near = sorted(codes, key=lambda each: not each.startswith(code[:2].lower()))
        raise ShardwiseError(
            f"{flag} {code} is not a language of this tokenizer.{did_you_mean(code, codes)}\n"
            f"Give one of {some_of(near, 8)}."
        )
    return code


def _starting_code(tokenizer: Tokenizer, generation: Any) -> str | None:
    starts = (generation.forced_bos_token_id, generation.decoder_start_token_id)
    return next((code for code, index in _codes(tokenizer).items() if index in starts), None)


def chooses_own_language(tokenizer: Tokenizer, generation: Any) -> bool:
    """Whether the tokenizer has language codes, and this generation config starts from none of them."""
    return has_language_codes(tokenizer) and _starting_code(tokenizer, generation) is None


def set_languages(spec: ModelSpec, tokenizer: Tokenizer, source: str | None, target: str | None) -> ModelSpec:
    """Gives the tokenizer these languages, and returns the spec whose generation starts from the target's code.

    With no `target`, generation keeps a code that the model's own settings have. Otherwise the tokenizer's is used.
    """
    if target:
        tokenizer.tgt_lang = _checked(tokenizer, "--tgt-lang", target)
    if source:
        _checked(tokenizer, "--src-lang", source)
    if not has_language_codes(tokenizer):
        return spec
    tokenizer.src_lang = source or tokenizer.src_lang  # setting it also puts the tokenizer back to reading sources
    own = _starting_code(tokenizer, spec.generation_config)
    if own and not target:
        tokenizer.tgt_lang = tokenizer.tgt_lang or own
        return spec
    return starting_from_target(spec, tokenizer)


@contextmanager
def languages_kept(tokenizer: Tokenizer) -> Iterator[None]:
    earlier = (tokenizer.src_lang, tokenizer.tgt_lang) if has_language_codes(tokenizer) else None
    try:
        yield
    finally:
        if earlier:
            tokenizer.tgt_lang, tokenizer.src_lang = earlier[1], earlier[0]


def starting_from_target(spec: ModelSpec, tokenizer: Tokenizer) -> ModelSpec:
    """Makes generation begin as the decoder's input does in training on the tokenizer's targets."""
    if not (has_language_codes(tokenizer) and tokenizer.tgt_lang and spec.config.is_encoder_decoder):
        return spec
    frame, generation = tokenizer(text_target="").input_ids, copy.deepcopy(spec.generation_config)
    code = next(token for token in frame if token != tokenizer.eos_token_id)
    if spec.config.model_type in _START_FROM_LAST_LABEL:
        generation.decoder_start_token_id = frame[-1]
    generation.forced_bos_token_id = None if generation.decoder_start_token_id == code else code
    return replace(spec, generation_config=generation)


def check_target_language(tokenizer: Tokenizer) -> None:
    """Most tokenizers take a target to be in the source's language until they are told otherwise. M2M100's fails."""
    if not has_language_codes(tokenizer) or tokenizer.tgt_lang or not tokenizer.src_lang:
        return
    try:
        tokenizer(text_target="")
    except KeyError:
        raise ShardwiseError("The tokenizer does not know the targets' language. Give it with --tgt-lang.") from None
    if tokenizer.tgt_lang:
        logger.warning("Targets are in %s, as the sources are. To translate, give --tgt-lang.", tokenizer.tgt_lang)
