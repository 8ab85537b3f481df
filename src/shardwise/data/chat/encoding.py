"""Tokenizes a rendered chat. Where a user typed the spelling of a special token, it stays text."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from itertools import count, islice
from typing import Any

from shardwise.compat import Tokenizer
from shardwise.data.forms.messages import END_THINK, THINK
from shardwise.data.readers.rows import Chat, Message
from shardwise.data.tokenizing import Span, encode_with_spans

_MARGIN = 256  # tokens read past those wanted, since the last few depend on the text that follows
_PRIVATE_USE = 0xF0000

Hidden = Mapping[str, str]
"""Maps each typed special token to a stand-in of the same length, on which the template cannot act."""


def _revealed(text: str, hidden: Hidden) -> tuple[str, list[Span]]:
    """Returns the text as it was typed, and the places of its typed special tokens."""
    spans = []
    for spelling, stand_in in hidden.items():
        spans += [match.span() for match in re.finditer(stand_in, text)]
        text = text.replace(stand_in, spelling)
    return text, sorted(spans)


class ChatEncoder:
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

    def tokens(
        self, rendered: str, hidden: Hidden, most: int | None, part: Span | None = None
    ) -> tuple[list[int], Iterable[Span]]:
        """Returns the first `most` ids of the text or of a part of it, and the characters that each stands for."""
        (text, typed), (first, last) = _revealed(rendered, hidden), part or (0, len(rendered))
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
            start, end = ends[run_start - 1] if run_start else first, ends[-1]
            del ids[run_start:], starts[run_start:], ends[run_start:]
            again = encode_with_spans(self._tokenizer, text[start:end], start, split_special_tokens=True)
            for pair in islice(again, None if budget is None else max(budget - run_start, 0)):
                add(*pair)

        for token, span in encode_with_spans(self._tokenizer, text[first:last], first, split_special_tokens=False):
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


def covers(token: Span, span: Span) -> bool:
    """Says whether a token holds any of a span. Tokenizers report a token of spaces as an empty span at its end."""
    return token[1] > span[0] and (token[0] < span[1] or token[1] <= span[1])
