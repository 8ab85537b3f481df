"""Renders a conversation with its template, and knows which characters each message became."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import jinja2

from shardwise.data.readers.rows import BadRow, Message, TooLarge
from shardwise.data.remarks import Remarks
from shardwise.data.tokenizing import Span, encode_with_spans
from shardwise.errors import ShardwiseError, first_line
from shardwise.hf_internals import Tokenizer

MESSAGE_LIMIT = 10_000
_MARGIN = 256  # tokens read past those wanted, since the last few depend on the text that follows
_MARK = re.compile("\ue000(\\d+)\ue001")  # private-use characters, which no template has


@dataclass(frozen=True)
class Rendered:
    text: str
    contents: Sequence[Span]
    """What users wrote, in order. There, a special token's spelling is only text."""
    replies: Sequence[Span]
    """What is supervised: each reply with its end token."""


class _LeftOut(BadRow):
    def __init__(self, role: str) -> None:
        super().__init__(f"the chat template leaves out a {role} message; choose another --chat-template")
        self.role = role


def check_count(messages: Sequence[Message]) -> None:
    if len(messages) > MESSAGE_LIMIT:
        raise TooLarge(f"it has {len(messages):,} messages, and the limit is {MESSAGE_LIMIT:,}")


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.is_fast:
            raise ShardwiseError("Chats need a tokenizer that has a tokenizer.json. Name one with --tokenizer.")
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special = {index: token.content for index, token in added.items() if token.special}
        spellings = sorted((token.content for token in added.values() if token.content.strip()), key=len, reverse=True)
        self._end = re.compile(r"\s*(" + "|".join(map(re.escape, spellings)) + ")")
        self.end_tokens: set[str] = set()
        """The special tokens with which the template has ended a reply so far."""

    def _apply(self, roles: Sequence[str], contents: Sequence[str], generation_prompt: bool) -> str:
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generation_prompt)
            )
        except jinja2.TemplateSyntaxError as error:
            raise ShardwiseError(
                f"The chat template is not valid Jinja: {error.message}, line {error.lineno}. Correct it."
            ) from error
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it ({first_line(error)})") from error

    def render(self, messages: Sequence[Message], *, generation_prompt: bool = False) -> Rendered:
        """Refuses a template that drops or rewrites a message.

        The chat is rendered twice. With numbered marks for the contents, it shows the template's own text, and
        with the real contents, it shows what stands between that text.
        """
        check_count(messages)
        roles = [message.role for message in messages]
        real = self._apply(roles, [message.content for message in messages], generation_prompt)
        marked = self._apply(roles, [f"\ue000{at}\ue001" for at in range(len(roles))], generation_prompt)
        return self._fill(_MARK.split(marked), real, messages)

    def render_prompt(self, messages: Sequence[Message], remarks: Remarks) -> Rendered:
        """For generation, where a template may drop or rewrite messages, as some do with earlier reasoning."""
        try:
            return self.render(messages, generation_prompt=True)
        except TooLarge:
            raise
        except _LeftOut as error:
            remarks.note(error.role, f"The chat template leaves out a {error.role} message, so it has no effect.")
        except BadRow:
            pass
        real = self._apply([each.role for each in messages], [each.content for each in messages], True)
        return Rendered(real, _joined(self._typed_spellings(messages, real)), [])

    def _typed_spellings(self, messages: Sequence[Message], real: str) -> Iterator[Span]:
        """Where the special tokens that were typed in messages are in the rendered text.

        The chat is rendered again with a stand-in of the same length for each spelling, one role at a time.
        """
        roles, present = [message.role for message in messages], set(real)
        filler = next(character for character in map(chr, count(0xF0000)) if character not in present)
        typed = {(word, each.role) for each in messages for word in self._special.values() if word in each.content}
        for word, role in typed:
            stand_in = filler * len(word)
            contents = [m.content.replace(word, stand_in) if m.role == role else m.content for m in messages]
            hidden = self._apply(roles, contents, True)
            if hidden.replace(stand_in, word) == real:
                yield from _occurrences(stand_in, hidden)
            else:  # the template acts on this spelling, as on </think>, so look for the messages that it left whole
                for content in {m.content.strip() for m in messages if m.role == role and word in m.content}:
                    yield from _occurrences(content, real)

    def _fill(self, frame: list[str], real: str, messages: Sequence[Message]) -> Rendered:
        """`frame` alternates the template's own text with the numbers of messages."""
        if left_out := set(range(len(messages))) - set(map(int, frame[1::2])):
            raise _LeftOut(messages[min(left_out)].role)
        text, at = frame[0], len(frame[0])
        contents, replies = [], []
        for number, following in zip(frame[1::2], frame[2::2], strict=True):
            message = messages[int(number)]
            whole = message.content
            content = next(
                (
                    c
                    for c in (whole, whole.strip(), whole.lstrip(), whole.rstrip())
                    if real.startswith(c + following, at)
                ),
                None,
            )
            if content is None or not real.startswith(frame[0]):
                raise BadRow(f"the chat template rewrites a {message.role} message; choose another --chat-template")
            at += len(content + following)
            contents.append((len(text), len(text) + len(content)))
            if message.supervised:
                following, end = self._with_end_token(following)
                replies.append((len(text), len(text) + len(content) + end))
            text += content + following
        return Rendered(text, contents, replies)

    def _with_end_token(self, following: str) -> tuple[str, int]:
        """The template's text after a reply, and how much of it ends the reply."""
        if match := self._end.match(following):
            self.end_tokens.add(match[1])
            return following, match.end()
        return self._tokenizer.eos_token + following, len(self._tokenizer.eos_token)

    def tokens(
        self, rendered: Rendered, most: int | None, part: Span | None = None
    ) -> tuple[list[int], Iterable[Span]]:
        """The first `most` ids of the text or of a part of it, and the characters that each stands for."""
        text, (first, last) = rendered.text, part or (0, len(rendered.text))
        budget = None if most is None else most + _MARGIN
        ids, starts, ends = array("i"), array("q"), array("q")
        run_start, has_spelling = 0, False  # of the tokens since the template's last special token

        def add(token: int, span: Span) -> None:
            ids.append(token)
            starts.append(span[0])
            ends.append(span[1])

        def tokenize_run_as_text() -> None:
            start, end = ends[run_start - 1] if run_start else first, ends[-1]
            del ids[run_start:], starts[run_start:], ends[run_start:]
            again = encode_with_spans(self._tokenizer, text[start:end], start, split_special_tokens=True)
            for pair in islice(again, None if budget is None else max(budget - run_start, 0)):
                add(*pair)

        is_typed = _TypedCheck(rendered)
        for token, span in encode_with_spans(self._tokenizer, text[first:last], first, split_special_tokens=False):
            is_template_token = token in self._special and not is_typed(self._special[token], span)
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


class _TypedCheck:
    """Tells whether a special token came from a message's content, rather than from the template."""

    def __init__(self, rendered: Rendered) -> None:
        self._text, self._contents = rendered.text, rendered.contents
        self._holds: dict[tuple[str, int], bool] = {}

    def __call__(self, spelling: str, token: Span) -> bool:
        for at in range(bisect_right(self._contents, token[0], key=lambda span: span[1]), len(self._contents)):
            start, end = self._contents[at]
            if start >= token[1]:
                break
            if (spelling, at) not in self._holds:
                self._holds[spelling, at] = self._text.find(spelling, start, end) >= 0
            if self._holds[spelling, at]:
                return True
        return False


def _occurrences(part: str, text: str) -> Iterator[Span]:
    end = 0
    while (start := text.find(part, end)) >= 0:
        end = start + len(part)
        yield start, end


def _joined(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def covers(token: Span, span: Span) -> bool:
    """Whether a token holds any of a span. Tokenizers report a token of spaces as an empty span at its end."""
    return token[1] > span[0] and (token[0] < span[1] or token[1] <= span[1])
