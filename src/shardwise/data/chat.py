"""Renders a conversation with its template, and knows which characters each message became."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import jinja2

from shardwise.data.readers.rows import BadRow, Message
from shardwise.errors import ShardwiseError, first_line
from shardwise.hf_internals import Tokenizer

Span = tuple[int, int]
_MARK = re.compile("\ue000(\\d+)\ue001")  # private-use characters, which no template has


@dataclass(frozen=True)
class Rendered:
    text: str
    contents: Sequence[Span]
    """What users wrote, in which a special token's spelling is only text."""
    replies: Sequence[Span]
    """What is supervised: each reply with its end token."""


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
        """Those that the template was seen to close a reply with."""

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

    def render(self, messages: Sequence[Message], *, generation_prompt: bool = False, strict: bool = True) -> Rendered:
        """It renders twice: with marks for the contents, to learn the frame, and then to see what fills it.

        Unless `strict`, a template may drop or rewrite messages, as some do with earlier reasoning.
        """
        roles = [message.role for message in messages]
        real = self._apply(roles, [message.content for message in messages], generation_prompt)
        try:
            marked = self._apply(roles, [f"\ue000{at}\ue001" for at in range(len(roles))], generation_prompt)
            return self._fill(_MARK.split(marked), real, messages)
        except BadRow:
            if strict:
                raise
        found = ((real.find(m.content.strip()), len(m.content.strip())) for m in messages)
        return Rendered(real, [(at, at + size) for at, size in found if at >= 0], [])

    def _fill(self, frame: list[str], real: str, messages: Sequence[Message]) -> Rendered:
        if left_out := set(range(len(messages))) - set(map(int, frame[1::2])):
            role = messages[min(left_out)].role
            raise BadRow(f"the chat template leaves out a {role} message; choose another --chat-template")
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
            contents.append((len(text), len(text + content)))
            if message.supervised:
                following, end = self._with_end_token(following)
                replies.append((len(text), len(text + content) + end))
            text += content + following
        return Rendered(text, contents, replies)

    def _with_end_token(self, following: str) -> tuple[str, int]:
        """The template's text after a reply, and how much of it ends the reply."""
        if match := self._end.match(following):
            self.end_tokens.add(match[1])
            return following, match.end()
        return self._tokenizer.eos_token + following, len(self._tokenizer.eos_token)

    def tokens(self, rendered: Rendered, most_characters: int | None = None) -> tuple[list[int], list[Span]]:
        """Ids, and the characters that each stands for."""
        text = rendered.text[:most_characters]

        def is_genuine(token: tuple[int, Span]) -> bool:
            index, (start, end) = token
            return index in self._special and not any(
                a < end and start < b and self._special[index] in text[a:b] for a, b in rendered.contents
            )

        tokens: list[tuple[int, Span]] = []
        for genuine, members in groupby(self._encode(text, 0, split_special_tokens=False), is_genuine):
            run = list(members)
            if not genuine and any(index in self._special for index, _ in run):
                start = tokens[-1][1][1] if tokens else 0
                run = self._encode(text[start : run[-1][1][1]], start, split_special_tokens=True)
            tokens += run
        return [index for index, _ in tokens], [span for _, span in tokens]

    def _encode(self, text: str, offset: int, **options: bool) -> list[tuple[int, Span]]:
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False, **options)
        return [
            (index, (start + offset, end + offset))
            for index, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
        ]


def covers(token: Span, span: Span) -> bool:
    """Whether a token holds any of a span. Tokenizers report a token of spaces as an empty span at its end."""
    return token[1] > span[0] and (token[0] < span[1] or token[1] <= span[1])
