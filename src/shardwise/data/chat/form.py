"""From a chat to token ids: as a prompt, or as examples with labels on what the model must write."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import chain

from shardwise.data.chat.coverage import left_out
from shardwise.data.chat.encoding import ChatEncoder, Hidden, covers
from shardwise.data.chat.repairs import rearranged
from shardwise.data.chat.replies import Replies, refuse
from shardwise.data.chat.reply_form import ReplyForm, learn_reply_form
from shardwise.data.chat.template import Template
from shardwise.data.readers.rows import BadRow, Chat
from shardwise.data.remarks import Remarks
from shardwise.runtime.examples import IGNORED, Example

_REPAIRED = {"several tool calls in one reply", "a system message", "a developer message"}
"""If a template leaves out one of these, it may show it in a rearranged prompt."""


class ChatFormat:
    def __init__(self, template: Template, stop_tokens: Collection[str] = ()) -> None:
        """`stop_tokens` are those at which the model stops already."""
        self.template, self._encoder = template, ChatEncoder(template.tokenizer)
        self._stop_tokens = stop_tokens

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.template, self._stop_tokens)

    @cached_property
    def reply_form(self) -> ReplyForm:
        return learn_reply_form(self.template, self._stop_tokens)

    def _prepared(self, chat: Chat, remarks: Remarks) -> tuple[Chat, Hidden]:
        if unknown := self.template.unknown(chat.variables):
            remarks.note("variables", f"The chat template never reads {unknown[0]!r}, of chat_template_kwargs.")
        return self._encoder.hide(self.template.adapted(chat))

    def prompt(self, chat: Chat, remarks: Remarks, most: int, *, continued: bool = False) -> list[int]:
        """Returns the first `most` ids before the next reply. A part that the template leaves out gets a note."""
        chat, hidden = self._prepared(chat, remarks)
        best: tuple[str, list[str]] | None = None
        refusals = []
        for each in chain([chat], rearranged(chat)):
            try:
                text = self.template.left_open(each) if continued else self.template.apply(each, generation_prompt=True)
                lost = list(left_out(self.template, each, reply=False))
            except BadRow as error:
                refusals.append(error)
                continue
            if best is None or len(_REPAIRED.intersection(lost)) < len(_REPAIRED.intersection(best[1])):
                best = text, lost
            if _REPAIRED.isdisjoint(lost):
                break
        if best is None:
            raise refusals[0]
        for part in best[1]:
            remarks.note(part, f"The chat template leaves out {part}, so it has no effect.")
        return self._encoder.tokens(best[0], hidden, most)[0]

    def end_of_prompt(self, chat: Chat, remarks: Remarks, characters: int) -> tuple[list[int], bool]:
        """Returns the ids of the last `characters` before the next reply, and whether any are left off."""
        chat, hidden = self._prepared(chat, remarks)
        text = self.template.apply(chat, generation_prompt=True)
        refuse(left_out(self.template, chat, reply=False))
        start = max(len(text) - characters, 0)
        return self._encoder.tokens(text, hidden, None, (start, len(text)))[0], start > 0

    def examples(self, chat: Chat, remarks: Remarks, most: int, characters: int) -> Iterator[Example]:
        """Each has at most `most` tokens, from the first `characters` of its text."""
        chat, hidden = self._prepared(chat, remarks)

        def too_long(context: str) -> bool:
            return len(context) > most and len(self._encoder.tokens(context[:characters], hidden, most)[0]) == most

        for text, replies in self.replies.rendered(chat, remarks, too_long):
            ids, spans = self._encoder.tokens(text[:characters], hidden, most)
            ends = [end for _, end in replies]
            labels = []
            for token, span in zip(ids, spans, strict=True):
                at = bisect_left(ends, span[0])  # only the first two replies that reach the token can hold any of it
                labels.append(token if any(covers(span, each) for each in replies[at : at + 2]) else IGNORED)
            yield Example(ids, labels)
