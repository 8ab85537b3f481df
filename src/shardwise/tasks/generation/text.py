"""Turns new tokens into text as they come, without ever having to take any of it back."""

import copy
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from shardwise.compat import Tokenizer

_PROMPT_TAILS = (8, 128)  # the longer is read if the shorter has only special tokens
_CHARACTER_BYTES = 4
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# The next token can change these endings: a part of a character, and the mark of a word that goes on (CTRL's).
_OPEN_ENDINGS = (_INCOMPLETE, "@@")
_TIDIED_ENDING = re.compile(r"([ ']| n| '[vr])\Z")  # such as the beginning of " ." or " n't"


def tidies_spaces(tokenizer: Tokenizer) -> bool:
    """Says whether the tokenizer's own `decode` drops spaces before punctuation. That would corrupt BPE's text."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    return bool(tokenizer.clean_up_tokenization_spaces) and type(model).__name__ != "BPE"


class Transcript:
    """Holds the text that follows a prompt, up to the first stop string.

    A token's text depends on its neighbours, so pending tokens are decoded after the last ones that settled.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str], tidy: bool = False) -> None:
        self._tokenizer, self._tidy = tokenizer, tidy
        self._stop: tuple[str, ...] = ()
        self._special_spans: tuple[range, ...] = ()
        """Says where the text spells a special token. It does so only for a stop string that names the token."""
        self._branches: dict[tuple[int, ...], Transcript] = {}
        for size in _PROMPT_TAILS:
            self._settled: tuple[int, ...] = ()
            self._pending: tuple[int, ...] = ()
            self._text = self._settled_text = self._pending_text = self._in_prompt = ""
            for token in prompt[-size:]:
                self.add(token)
            if self._settled or len(prompt) <= size:
                break
        self._text, self._pending_text, self._in_prompt = "", "", self._pending_text
        self._stop, self._given = tuple(sorted(stop)), 0
        self._safe = 0
        """No stop string begins before this place in the text."""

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
            if any(name in stop for stop in self._stop):
                self._settle(self._pending_text + name, ())
                self._special_spans += (range(len(self._text) - len(name), len(self._text)),)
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
        self._text += text
        self._pending, self._pending_text, self._in_prompt = (), "", ""
        while self._stop and self._safe < len(self._text) and not self._may_stop_at(self._text[self._safe :]):
            self._safe += 1

    def _may_stop_at(self, rest: str) -> bool:
        """Says whether this begins with a stop string, or is the beginning of one."""
        at = bisect_left(self._stop, rest)
        return rest.startswith(self._stop) or (at < len(self._stop) and self._stop[at].startswith(rest))

    def take(self, *, final: bool = False) -> str:
        """Returns the text not yet taken. Until the end, it holds back what might become a stop string."""
        text, start = self._text, self._given
        self._given = self._safe if self._stop else len(text)
        if final:
            text += self._pending_text
            found = (text.find(stop, self._safe) for stop in self._stop)
            self._given = min((at for at in found if at >= 0), default=len(text))
        if self._special_spans:
            shown = (at for at in range(start, self._given) if not any(at in span for span in self._special_spans))
            return "".join(text[at] for at in shown)
        return text[start : self._given]

    def finish(self, tokens: Sequence[int]) -> str:
        """Returns the text of these tokens, which are all the new ones."""
        if not self._stop:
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
        rest = branch._text[branch._safe :] + branch._pending_text.rstrip(_INCOMPLETE)
        return any(stop in rest for stop in self._stop)
