"""From a chat to token ids: as a prompt, or as examples with labels on what the model must write."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property, reduce
from itertools import chain, combinations, count, islice, takewhile
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.data.chat.replies import Replies
from shardwise.data.chat.reply_form import ReplyForm, learn_reply_form
from shardwise.data.chat.template import NO_PARAMETERS, Template, left_out, refuse
from shardwise.data.forms.messages import END_THINK, THINK
from shardwise.data.readers.rows import BadRow, Chat, Message
from shardwise.data.remarks import Remarks
from shardwise.data.tokenizing import Span, encode_with_spans
from shardwise.runtime.examples import IGNORED, Example

_REPAIRED = {"several tool calls in one reply", "a system message", "a developer message"}
"""If a template leaves out one of these, it may show it in a rearranged prompt."""
_MARGIN = 256  # tokens read past those wanted, since the last few depend on the text that follows
_PRIVATE_USE = 0xF0000

Hidden = Mapping[str, str]
"""Maps each typed special token to a stand-in of the same length, on which the template cannot act."""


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
        tried, refusals = [], []
        for each in chain([chat], _rearranged(chat)):
            try:
                text = self.template.left_open(each) if continued else self.template.apply(each, generation_prompt=True)
                tried.append((text, lost := list(left_out(self.template, each, reply=False))))
                if _REPAIRED.isdisjoint(lost):
                    break
            except BadRow as error:
                refusals.append(error)
        if not tried:
            raise refusals[0]
        text, lost = min(tried, key=lambda each: len(_REPAIRED.intersection(each[1])))
        for part in lost:
            remarks.note(part, f"The chat template leaves out {part}, so it has no effect.")
        return self._encoder.tokens(text, hidden, most)[0]

    def end_of_prompt(self, chat: Chat, remarks: Remarks, characters: int) -> tuple[list[int], bool]:
        """Returns the ids of the last `characters` before the next reply, and whether any are left off."""
        chat, hidden = self._prepared(chat, remarks)
        text = self.template.apply(chat, generation_prompt=True)
        refuse(left_out(self.template, chat, reply=False))
        return self._encoder.tokens(text[-characters:], hidden, None)[0], len(text) > characters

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
                labels.append(token if any(_covers(span, each) for each in replies[at : at + 2]) else IGNORED)
            yield Example(ids, labels)


class ChatEncoder:
    """Tokenizes a rendered chat. Where a user typed the spelling of a special token, it stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {index: each.content for index, each in tokenizer.added_tokens_decoder.items() if each.special}
        self._spellings = re.compile(
            "|".join(map(re.escape, sorted(self._special.values(), key=len, reverse=True))) or "(?!)"
        )
        source = str(tokenizer.chat_template)
        splits_on = re.findall(r"""split\(\s*['"]([^'"]+)['"]""", source)
        self._meant = {THINK, END_THINK, *splits_on}
        """In a reply, these are the tokens themselves."""

    def hide(self, chat: Chat) -> tuple[Chat, Hidden]:
        stand_ins: dict[str, str] = {}
        unused = (chr(code) for code in count(_PRIVATE_USE) if f"\\U{code:08x}" not in ascii(chat))

        def stand_in(spelling: str, in_reply: bool) -> str:
            if in_reply and spelling in self._meant:
                return spelling
            if spelling not in stand_ins:
                stand_ins[spelling] = next(unused) * len(spelling)
            return stand_ins[spelling]

        def hidden(value: Any, in_reply: bool = False) -> Any:
            if isinstance(value, str):
                return self._spellings.sub(lambda match: stand_in(match[0], in_reply), value)
            if isinstance(value, Mapping):
                return {hidden(key): hidden(item) for key, item in value.items()}
            return list(map(hidden, value)) if isinstance(value, list | tuple) else value

        def message(given: Message) -> Message:
            calls = tuple(replace(call, **hidden(asdict(call))) for call in given.calls)
            answers = given.answers and replace(given.answers, **hidden(asdict(given.answers)))
            content = hidden(given.content, given.role == "assistant")
            return Message(given.role, content, given.supervised, hidden(given.reasoning), calls, answers)

        return Chat(list(map(message, chat.messages)), hidden(chat.tools), chat.variables), stand_ins

    def tokens(self, text: str, hidden: Hidden, most: int | None) -> tuple[list[int], Iterable[Span]]:
        """Returns the first `most` ids of the text, and the characters that each stands for."""
        typed = sorted(match.span() for stand_in in hidden.values() for match in re.finditer(stand_in, text))
        for spelling, stand_in in hidden.items():  # the typed special tokens come back, in the same places
            text = text.replace(stand_in, spelling)
        budget = None if most is None else most + _MARGIN
        ids, starts, ends = array("i"), array("q"), array("q")
        run_start, has_spelling = 0, False  # of the tokens since the template's last special token

        def add(token: int, span: Span) -> None:
            ids.append(token)
            starts.append(span[0])
            ends.append(span[1])

        def is_typed(span: Span) -> bool:
            at = bisect_right(typed, span[0], key=lambda each: each[1])
            return at < len(typed) and typed[at][0] < span[1]

        def tokenize_run_as_text() -> None:
            start, end = ends[run_start - 1] if run_start else 0, ends[-1]
            del ids[run_start:], starts[run_start:], ends[run_start:]
            again = encode_with_spans(self._tokenizer, text[start:end], start, split_special_tokens=True)
            for pair in islice(again, None if budget is None else max(budget - run_start, 0)):
                add(*pair)

        for token, span in encode_with_spans(self._tokenizer, text, 0, split_special_tokens=False):
            is_template_token = token in self._special and not is_typed(span)
            if is_template_token and has_spelling:
                tokenize_run_as_text()
            add(token, span)
            has_spelling = not is_template_token and (has_spelling or token in self._special)
            run_start = len(ids) if is_template_token else run_start
            if budget is not None and len(ids) >= budget:
                break
        if has_spelling:
            tokenize_run_as_text()
        return ids[:most].tolist(), zip(starts[:most], ends[:most], strict=True)


def _covers(token: Span, span: Span) -> bool:
    """Says whether a token holds any of a span. Tokenizers report a token of spaces as an empty span at its end."""
    return token[1] > span[0] and (token[0] < span[1] or token[1] <= span[1])


def _rearranged(chat: Chat) -> Iterator[Chat]:
    """Yields other forms of a prompt that a template cannot take as it stands, with the fewest changes first."""
    repairs = [each for each in (_one_system, _whole_tools, _one_call_each, _text_as_reasoning) if each(chat) != chat]
    for size in range(1, len(repairs) + 1):
        for chosen in combinations(repairs, size):
            yield reduce(lambda so_far, repair: repair(so_far), chosen, chat)


def _one_system(chat: Chat) -> Chat:
    first = list(takewhile(lambda message: message.role in ("system", "developer"), chat.messages))
    joined = [replace(message, content="\n\n".join(each.content for each in first)) for message in first[:1]]
    return replace(chat, messages=[*joined, *chat.messages[len(first) :]])


def _whole_tools(chat: Chat) -> Chat:
    empty = {"description": "", "parameters": NO_PARAMETERS}
    return replace(chat, tools=[{**tool, "function": empty | dict(tool["function"])} for tool in chat.tools])


def _one_call_each(chat: Chat) -> Chat:
    """Each later call of a reply follows the result of the one before."""
    messages, waiting = list[Message](), list[Message]()
    for message in chat.messages:
        if message.answers and waiting and messages[-1].answers:
            messages.append(waiting.pop(0))
        elif not message.answers:
            messages += waiting
            waiting = [Message("assistant", "", False, "", (call,)) for call in message.calls[1:]]
        messages.append(replace(message, calls=message.calls[:1]))
    return replace(chat, messages=messages + waiting)


def _text_as_reasoning(chat: Chat) -> Chat:
    messages = [
        replace(each, content="", reasoning=f"{each.reasoning}\n\n{each.content}")
        if each.calls and each.content and each.reasoning
        else each
        for each in chat.messages
    ]
    return replace(chat, messages=messages)
