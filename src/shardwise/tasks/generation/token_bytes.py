"""Spells single tokens, which may hold only part of a character."""

import re

from transformers.convert_slow_tokenizer import bytes_to_unicode

from shardwise.compat import Tokenizer

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of(self, token: int) -> bytes:
        # A token is decoded twice over, because many tokenizers drop the space with which a text begins.
        once, twice = (self._tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2))
        if "\N{REPLACEMENT CHARACTER}" not in once:
            return str(twice[len(once) :]).encode()
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := _ONE_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else str(once).encode()
