"""Turns new tokens into text as they come, without ever having to take any of it back."""

from collections.abc import Sequence

from shardwise.hf_internals import Tokenizer

_CONTEXT = 4  # tokens of the prompt that decide the first new token's leading space
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """The text that follows a prompt, up to the first stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop, self._known = tokenizer, stop, len(tokenizer)
        # With byte tokens, a context that starts inside a character would spoil the characters after it.
        tails = [list(prompt[-size:]) for size in range(_CONTEXT, _CONTEXT + 4)]
        self._settled = next((tail for tail in tails if not self._decode(tail).startswith(_INCOMPLETE)), tails[0])
        self._pending: list[int] = []
        self._text = ""
        self._given = 0

    def _decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        known = [token for token in tokens if token < self._known]  # an embedding may have spare rows
        return str(self._tokenizer.decode(known, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def _pending_text(self) -> str:
        before, after = self._decode(self._settled), self._decode(self._settled + self._pending)
        for beginning in (before, before.rstrip(_INCOMPLETE)):
            if after.startswith(beginning):
                return after[len(beginning) :]
        return self._decode(self._pending)

    def add(self, token: int) -> None:
        self._pending.append(token)
        text = self._pending_text()
        if text and not text.endswith(_INCOMPLETE):  # or else a character may be waiting for more bytes
            self._text += text
            self._settled, self._pending = self._pending, []

    def take(self, *, final: bool = False) -> str:
        """The text not yet taken. Until the end, it holds back what might become a stop string."""
        text = self._text + (self._pending_text() if final and self._pending else "")
        end = min((at for stop in self._stop if (at := text.find(stop)) >= 0), default=len(text))
        if not final:
            beginnings = (stop[:size] for stop in self._stop for size in range(1, len(stop)))
            end = min([end, *(len(text) - len(each) for each in beginnings if text.endswith(each))])
        piece, self._given = text[self._given : end], max(end, self._given)
        return piece

    def reaches_stop(self, tokens: Sequence[int]) -> bool:
        """Whether these new tokens complete a stop string, which must lie wholly in the new text.

        This leaves the transcript as it is, so one serves all of a prompt's beams.
        """
        if not self._stop:
            return False
        recent = max(len(stop.encode()) for stop in self._stop) + _CONTEXT
        context = self._settled if len(tokens) <= recent else []
        before = self._decode(context, special=True).rstrip(_INCOMPLETE)
        text = self._decode([*context, *tokens[-recent:]], special=True).removeprefix(before)
        return any(stop in text for stop in self._stop)
