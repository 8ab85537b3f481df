"""Finds what a model must write, from how a chat's text grows with each reply."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardwise.data.chat.template import QUESTION, Template, left_out, mark, refuse
from shardwise.data.forms.messages import inline_reasoning
from shardwise.data.readers.rows import BadRow, Chat, Message
from shardwise.data.remarks import Remarks
from shardwise.data.tokenizing import Span
from shardwise.runtime.examples import shared_length

Rendered = tuple[str, list[Span]]
"""Holds a chat's text, and the places that are supervised: all that the model writes, up to each end token."""


@dataclass(frozen=True)
class _Reply:
    text: str
    """Holds the context as generation renders it, and then the reply."""
    start: int
    end: int
    ended: bool
    """Says whether the template closed it with a token."""


def _shared(one: str, other: str) -> int:
    return len(one) if other.startswith(one) else shared_length(one, other)


class Replies:
    def __init__(self, template: Template, stop_tokens: Collection[str]) -> None:
        self._template = template
        added = template.tokenizer.added_tokens_decoder.values()
        spellings = sorted((token.content for token in added if token.content.strip()), key=len, reverse=True)
        self._token = re.compile(r"\s*(" + "|".join(map(re.escape, spellings)) + ")")
        self._special = tuple(token.content for token in added if token.special)
        self._eos: str = template.tokenizer.eos_token
        self._stops = {self._eos, *stop_tokens}
        self.end_tokens: set[str] = set()
        """Holds the tokens with which the template has ended a reply so far."""

    def rendered(self, chat: Chat, remarks: Remarks, too_long: Callable[[str], bool]) -> Iterator[Rendered]:
        """Yields one text for the whole chat, or several where the template changes a reply once another follows it.

        It stops at the first reply whose context is `too_long`.
        """
        found: list[_Reply] = []
        places = [at for at, message in enumerate(chat.messages) if message.supervised]
        for number, at in enumerate(places, 1):
            so_far = replace(chat, messages=chat.messages[: at + 1])
            reply = self._reply(so_far)
            last = number == len(places) or (number.bit_count() == 1 and too_long(reply.text[: reply.start]))
            self._check(so_far, reply, remarks, context=last)
            if found and not reply.text.startswith(found[-1].text[: found[-1].end]):
                yield self._joined(found, found[-1].text)
                found = []
            found.append(reply)
            if last:
                break
        text = found[-1].text
        if at == places[-1] < len(chat.messages) - 1:
            whole = self._template.apply(chat)
            text = whole if whole.startswith(text[: found[-1].end]) else text
        yield self._joined(found, text)

    def _reply(self, chat: Chat) -> _Reply:
        apply, context = self._template.apply, replace(chat, messages=chat.messages[:-1])
        text = apply(chat)
        if not context.messages:
            opening = apply(replace(chat, messages=[Message("assistant", mark(0), False)]))
            start = _shared(opening.partition(mark(0))[0], text)
        elif (start := _shared(prompt := apply(context, generation_prompt=True), text)) < len(prompt):
            # The template changes earlier text once a reply follows. Only what comes after the context is the reply's.
            tagged = [*context.messages[:-1], replace(last := context.messages[-1], content=last.content + mark(0))]
            _, seen, header = apply(replace(chat, messages=tagged), generation_prompt=True).partition(mark(0))
            _, kept, rest = apply(replace(chat, messages=[*tagged, chat.messages[-1]])).partition(mark(0))
            if seen and kept and prompt.endswith(header):
                before = prompt[: len(prompt) - len(header)]
                text, start = before + rest, len(before) + _shared(header, rest)
            start = self._at_a_token(text, start)
        return self._closed(text, start)

    def _at_a_token(self, text: str, start: int) -> int:
        """Two tags may begin alike, as <think> and <tool_call> do. The reply has the whole of its own."""
        inside = re.search(r"<[^<>\s]*$", text[max(start - 40, 0) : start])
        return start - len(inside[0]) if inside else start

    def _closed(self, text: str, start: int) -> _Reply:
        closing, usual = self._closing
        for tokens in ([usual] if usual else [], self._stops, self._special):
            ends = [(at + len(token), token) for token in tokens if (at := text.rfind(token, start)) >= 0]
            # Any other special token ends a reply only if nothing follows it, as after a tool call.
            if ends and (tokens is not self._special or not text[max(ends)[0] :].strip()) and closing.strip():
                self.end_tokens.add(max(ends)[1])
                return _Reply(text, start, max(ends)[0], ended=True)
        return _Reply(text, start, max(len(text.removesuffix(closing)), start), ended=False)

    @cached_property
    def _closing(self) -> tuple[str, str | None]:
        """Returns the template's text after a plain reply, and the token in it that ends the turn."""
        turns = [QUESTION, Message("assistant", mark(0), False)]
        try:
            closing = self._template.apply(Chat(turns)).partition(mark(0))[2]
            between = self._template.apply(Chat([*turns, QUESTION])).partition(mark(0))[2]
        except BadRow:
            return " ", None
        lasting = self._token.findall(closing[: _shared(closing, between)]) or self._token.findall(closing)[:1]
        return closing, next((token for token in lasting if token in self._stops), lasting[-1] if lasting else None)

    def _joined(self, replies: Sequence[_Reply], text: str) -> Rendered:
        """A reply that the template leaves open ends with the token that follows it, or else gets the end token."""
        pieces, spans, done, added = [], [], 0, 0
        for reply in replies:
            end, inserted = reply.end, ""
            if not reply.ended and (following := self._token.match(text, end)):
                end = following.end()
                self.end_tokens.add(following[1])
            elif not reply.ended:
                inserted = self._eos
            pieces += [text[done:end], inserted]
            spans.append((reply.start + added, end + added + len(inserted)))
            done, added = end, added + len(inserted)
        return "".join(pieces) + text[done:], spans

    def _check(self, chat: Chat, reply: _Reply, remarks: Remarks, *, context: bool) -> None:
        message, written = chat.messages[-1], reply.text[reply.start : reply.end]
        verbatim = message.content.strip() in written
        if context or message.reasoning or message.calls or not verbatim:
            refuse(left_out(self._template, chat, reply=True, context=context))
        if not (verbatim or inline_reasoning(message.content)[1].strip() in written):
            remarks.note("rewritten", "The chat template rewrites some replies. The model learns what it gives.")
