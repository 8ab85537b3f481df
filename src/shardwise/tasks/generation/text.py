"""Turns new tokens into text as they come, without ever having to take any of it back."""

import copy
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from transformers.convert_slow_tokenizer import bytes_to_unicode

from shardwise.compat import Tokenizer

_PROMPT_TAILS = (8, 128)  # the longer is read if the shorter has only special tokens
_CHARACTER_BYTES = 4
HIDDEN = "\ud800"  # no decoded text has half of a character
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# The next token can change these endings: a part of a character, and the mark of a word that goes on (CTRL's).
_OPEN_ENDINGS = (_INCOMPLETE, "@@")
_TIDIED_ENDING = re.compile(r"([ ']| n| '[vr])\Z")  # such as the beginning of " ." or " n't"
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")


def tidies_spaces(tokenizer: Tokenizer) -> bool:
    """Says whether the tokenizer's own `decode` drops spaces before punctuation. That would corrupt BPE's text."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    return bool(tokenizer.clean_up_tokenization_spaces) and type(model).__name__ != "BPE"


class Transcript:
    """Holds the text that follows a prompt, up to the first stop string.

    A token's text depends on its neighbours, so pending tokens are decoded after the last ones that settled.
    """

    _is_plain = True
    """The text has no marks to look for."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str], tidy: bool = False) -> None:
        self._tokenizer, self._tidy = tokenizer, tidy
        self._stop = tuple(sorted(stop))
        self.stop_string: str | None = None
        """Once the final text is taken, this is the stop string that ended it."""
        self._ready = self._unsafe = self._unsafe_shown = ""
        """The text not yet taken is ready as far as the first place where a stop string may begin."""
        self._branches: dict[tuple[int, ...], Transcript] = {}
        self._settled: tuple[int, ...] = ()
        self._pending: tuple[int, ...] = ()
        self._settled_text = self._pending_text = self._in_prompt = ""
        for size in _PROMPT_TAILS if prompt else ():
            tail = Transcript(tokenizer, (), (), tidy)
            for token in prompt[-size:]:
                tail.add(token)
            self._settled, self._settled_text = tail._settled, tail._settled_text
            self._pending, self._in_prompt = tail._pending, tail._pending_text
            if self._settled or len(prompt) <= size:
                break

    def _decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        text = self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=self._tidy)
        return str(text)

    def _read(self, pending: tuple[int, ...]) -> str:
        """Returns the text that these tokens add to the settled text."""
        text = self._decode(self._settled + pending)
        # With byte tokens, one bad byte makes the tokenizer replace all the bytes around it, even settled ones.
        text = text[len(self._settled_text) :] if text.startswith(self._settled_text) else self._decode(pending)
        old = self._in_prompt
        while not text.startswith(old):
            old = old[:-1]
        return text[len(old) :]

    def add(self, token: int) -> None:
        pending = (*self._pending, token)
        try:
            text = self._read(pending)
        except Exception:  # an embedding may have spare rows, which each kind of tokenizer refuses in its own way
            return
        if text == self._pending_text and not self._decode([token]) and (name := self._decode([token], special=True)):
            if self._spells(name):
                self._settle(self._pending_text, ())
                self._write(name, HIDDEN * len(name))
            return
        self._pending, self._pending_text = pending, text
        if text.endswith(_INCOMPLETE):
            self._skip_bad_bytes()
        elif text and not text.endswith(_OPEN_ENDINGS) and not (self._tidy and _TIDIED_ENDING.search(text)):
            self._settle(text, pending if text.strip() or not self._settled else ())

    def _skip_bad_bytes(self) -> None:
        """If the last tokens make a whole character, the bytes before them never will."""
        pending = self._pending
        for at in range(max(len(pending) - _CHARACTER_BYTES, 1), len(pending)):
            if (text := self._decode(pending[at:])) and _INCOMPLETE not in text:
                self._settle(self._read(pending[:at]) + text, pending[at:])
                return

    def _settle(self, text: str, context: tuple[int, ...]) -> None:
        """Later tokens are decoded after `context`, or after the earlier context if it is empty."""
        if context:
            self._settled, self._settled_text = context, self._decode(context)
        self._pending, self._pending_text, self._in_prompt = (), "", ""
        self._write(text, text)

    def _spells(self, special_token: str) -> bool:
        """Says whether this token is written out. Any other special token is skipped."""
        return any(special_token in stop for stop in self._stop)

    def _write(self, text: str, shown: str) -> None:
        """Adds text that has settled. `shown` is the same, with `HIDDEN` for each character of a special token."""
        text, shown = self._unsafe + text, self._unsafe_shown + shown
        places = range(len(text)) if self._stop else ()
        safe = next((at for at in places if self._may_stop_at(text[at:])), len(text))
        self._ready += shown[:safe]
        self._unsafe, self._unsafe_shown = text[safe:], shown[safe:]

    def _may_stop_at(self, rest: str) -> bool:
        """Says whether this begins with a stop string, or is the beginning of one."""
        at = bisect_left(self._stop, rest)
        return rest.startswith(self._stop) or (at < len(self._stop) and self._stop[at].startswith(rest))

    def _end(self) -> None:
        """Writes what was waiting for another token."""
        self._settle(self._pending_text, ())

    def take(self, *, final: bool = False) -> str:
        """Returns the text not yet taken. Until the end, it holds back what might become a stop string."""
        if final:
            self._end()
            found = ((self._unsafe.find(stop), stop) for stop in self._stop if stop in self._unsafe)
            at, self.stop_string = min(found, default=(None, None))
            self._ready += self._unsafe_shown[:at]
        text, self._ready = self._ready, ""
        return text.replace(HIDDEN, "")

    @property
    def _unsettled(self) -> str:
        """Returns the end of the text that a later token may change, which a stop string can still match."""
        return self._pending_text.rstrip(_INCOMPLETE)

    def finish(self, tokens: Sequence[int]) -> str:
        """Returns the text of these tokens, which are all the new ones."""
        if self._is_plain and not self._stop:
            with suppress(Exception):  # as in `add`
                if _INCOMPLETE not in (text := self._read((*self._pending, *tokens))):
                    return text
        for token in tokens:
            self.add(token)
        return self.take(final=True)

    def reaches_stop(self, tokens: Sequence[int]) -> bool:
        """Says whether the text of these new tokens has a stop string.

        One transcript serves all of a prompt's beams. It keeps a branch for each, which the next token extends.
        """
        path = tuple(tokens)
        parent = self._branches.get(path[:-1])
        branch = copy.copy(parent or self)
        branch._branches = {}
        for token in path[-1:] if parent else path:
            branch.add(token)
        while self._branches and len(oldest := next(iter(self._branches))) < len(path) - 1:
            del self._branches[oldest]
        self._branches[path] = branch
        branch.take()
        rest = branch._unsafe + branch._unsettled
        return any(stop in rest for stop in self._stop)


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Spells a single token, which may hold only part of a character."""
    # It is decoded twice over, because many tokenizers drop the space with which a text begins.
    once, twice = (tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2))
    if _INCOMPLETE not in once:
        return str(twice[len(once) :]).encode()
    piece = tokenizer.convert_ids_to_tokens(token)
    if byte := _ONE_BYTE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else str(once).encode()
