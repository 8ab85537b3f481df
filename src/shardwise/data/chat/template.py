"""Applies a chat template, giving it reasoning and tool calls in its own form, and finds what it leaves out."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import count, product
from typing import Any, NamedTuple

import jinja2

from shardwise.compat import Tokenizer
from shardwise.data.forms.messages import END_THINK, THINK, inline_reasoning
from shardwise.data.forms.tools import given_tools
from shardwise.data.readers.rows import BadRow, Chat, Message, ToolCall
from shardwise.errors import ShardwiseError, first_line
from shardwise.options.data import RESERVED_VARIABLES, TemplateOptions

logger = logging.getLogger(__name__)

MESSAGE_LIMIT = 10_000
_MARKS = re.compile(r"73914(\d{6})58462")
_TIME = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# By a token of the template: the pattern of its calls' ids, and how to make one.
_ID_FORMS = {
    "[TOOL_CALLS]": (r"[a-zA-Z0-9]{9}", "{number:09}"),
    "<|tool_call_begin|>": (r"functions\..+:\d+", "functions.{name}:{number}"),
}
NO_PARAMETERS = {"type": "object", "properties": {}, "required": []}
SAMPLE_TOOL = {"type": "function", "function": {"name": "f", "description": "?", "parameters": NO_PARAMETERS}}
QUESTION = Message("user", "?", False)
TOOLS, REASONING = "tool definitions", "a reply's reasoning"


def mark(number: int) -> str:
    """Returns a stand-in for a text. It is all digits, so that no filter of a template changes it."""
    return f"73914{number:06}58462"


def _marks_in(text: str) -> set[int]:
    return set(map(int, _MARKS.findall(text)))


def check_count(messages: Sequence[Message]) -> None:
    if len(messages) > MESSAGE_LIMIT:
        raise BadRow(f"it has {len(messages):,} messages, and the limit is {MESSAGE_LIMIT:,}")


class _Spelling(NamedTuple):
    """Says how a template takes its messages. Some multimodal ones need the content as a list of typed parts."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    none_beside_calls: bool = False


class Template:
    def __init__(self, tokenizer: Tokenizer, options: TemplateOptions, now: datetime | None = None) -> None:
        """`now` is the time that the template is told, so that its text does not change while it is in use."""
        if not tokenizer.is_fast:
            raise ShardwiseError("Chats need a tokenizer that has a tokenizer.json. Name one with --tokenizer.")
        self.tokenizer, self._now = tokenizer, now or datetime.now()
        self.tools, self._variables = given_tools(options.tools), options.chat_template_kwargs or {}
        self.source = str(tokenizer.chat_template)
        self.prints_time = bool(_TIME.search(self.source))
        if unknown := self.unknown(self._variables):
            logger.warning("--chat-template-kwargs: %s has no effect, as the template never reads it.", unknown[0])
        if self.tools and not self._shows(Chat([QUESTION], [_renamed(self.tools[0], mark(0))])):
            raise ShardwiseError("The chat template has no place for --tools. Use a model or template that has one.")

    @cached_property
    def takes_tools(self) -> bool:
        return self._shows(Chat([QUESTION], [_renamed(SAMPLE_TOOL, mark(0))]))

    def unknown(self, variables: Mapping[str, Any]) -> list[str]:
        return [name for name in variables if not re.search(rf"\b{re.escape(str(name))}\b", self.source)]

    def arguments(self, chat: Chat | None = None) -> dict[str, Any]:
        """Returns `apply_chat_template`'s arguments. A chat's own tools and variables override the options'."""
        tools = list(chat.tools if chat and chat.tools else self.tools)
        variables = {**self._variables, **(chat.variables if chat else {})}
        if taken := [name for name in variables if name in RESERVED_VARIABLES]:
            raise BadRow(f"its chat_template_kwargs cannot set {taken[0]}")
        try:
            source = self.tokenizer.get_chat_template(tools=tools or None)
        except ValueError as error:
            raise BadRow(f"no chat template suits it ({first_line(error)})") from error
        dated = _TIME.sub(lambda call: json.dumps(self._now.strftime(call[2]), ensure_ascii=False), source)
        return {**variables, "tools": tools or None, "chat_template": dated}

    def apply(self, chat: Chat, *, generation_prompt: bool = False) -> str:
        return self._rendered(chat, self._spelling, add_generation_prompt=generation_prompt)

    def left_open(self, chat: Chat) -> str:
        """Renders a chat up to the last character of its last message, so that the model goes on with that."""
        if chat.messages[-1].calls:
            raise BadRow("it ends with a tool call, which cannot be continued. Add the tool's result")
        return self._rendered(chat, self._spelling, continue_final_message=True)

    def _rendered(self, chat: Chat, spelling: _Spelling, **ending: bool) -> str:
        messages = [_as_given(message, spelling) for message in chat.messages]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **ending, **self.arguments(chat)))
        except jinja2.TemplateSyntaxError as error:
            raise ShardwiseError(
                f"The chat template is not valid Jinja: {error.message}, line {error.lineno}. Correct it."
            ) from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadRow(f"the chat template refuses it ({first_line(error)})") from error

    def adapted(self, chat: Chat) -> Chat:
        """Returns the chat with its roles and reasoning where this template looks for them."""
        check_count(chat.messages)
        messages = list(self._with_ids(map(self._adapted, chat.messages)))
        return replace(chat, messages=messages, tools=chat.tools or self.tools)

    def _with_ids(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Mistral's and Kimi's models know only their own form of a call's id, so any other id is replaced."""
        form = next((form for token, form in _ID_FORMS.items() if token in self.source), None)
        numbers, unanswered = count(), list[tuple[str, str]]()
        for message in messages:
            if form and message.calls:
                calls = tuple(replace(call, id=_id_in(form, call, next(numbers))) for call in message.calls)
                unanswered = [(old.id, new.id) for old, new in zip(message.calls, calls, strict=True)]
                message = replace(message, calls=calls)
            elif message.answers and unanswered:
                at = next((at for at, (old, _) in enumerate(unanswered) if old == message.answers.id), 0)
                message = replace(message, answers=replace(message.answers, id=unanswered.pop(at)[1]))
            yield message

    def _adapted(self, message: Message) -> Message:
        if message.role == "developer" and not re.search("""['"]developer['"]""", self.source):
            return replace(message, role="system")
        if message.reasoning and not self._has_reasoning_field and END_THINK in self.source:
            content = f"{THINK}\n{message.reasoning.strip()}\n{END_THINK}\n\n{message.content}"
            return replace(message, content=content, reasoning="")
        if message.role == "assistant" and END_THINK in message.content and not message.reasoning:
            reasoning, content = inline_reasoning(message.content)
            if self._has_reasoning_field and not re.search(rf"""\(\s*['"]{END_THINK}""", self.source):
                return replace(message, content=content, reasoning=reasoning)
        return message

    def _shows(self, chat: Chat, spelling: _Spelling | None = None, marks: int = 1) -> bool:
        """Says whether the first `marks` come out, and not in a Python dict's own spelling."""
        try:
            text = self._rendered(chat, spelling or self._spelling)
        except BadRow:
            return False
        return _marks_in(text) == set(range(marks)) and f"'{mark(0)}'}}" not in text

    @cached_property
    def _has_reasoning_field(self) -> bool:
        return bool(re.search(r"""reasoning_content|[.'"](thinking|reasoning)\b""", self.source)) and any(
            self._shows(Chat([QUESTION, Message("assistant", "!", False, mark(0))], (), variables))
            for variables in ({}, {"enable_thinking": True, "thinking": True})
        )

    @cached_property
    def _spelling(self) -> _Spelling:
        plain = Chat([Message("user", mark(0), False), Message("assistant", mark(1), False)])
        in_parts = not self._shows(plain, _Spelling(), 2) and self._shows(plain, _Spelling(content_in_parts=True), 2)
        calling = Chat([QUESTION, Message("assistant", "", False, "", (ToolCall("f", {"x": mark(0)}, "123456789"),))])
        spellings = [_Spelling(in_parts, *of_calls) for of_calls in product((False, True), repeat=2)]
        return next((each for each in spellings if self._shows(calling, each)), spellings[0])


def _renamed(tool: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return {**tool, "function": {**tool["function"], "name": name}}


def _id_in(form: tuple[str, str], call: ToolCall, number: int) -> str:
    return call.id if re.fullmatch(form[0], call.id) else form[1].format(name=call.name, number=number)


def _as_given(message: Message, spelling: _Spelling) -> dict[str, Any]:
    given: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        given |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.answers:
        given |= _present(name=message.answers.name, tool_call_id=message.answers.id)
    if message.calls:
        given["tool_calls"] = [_call(each, spelling.arguments_as_text) for each in message.calls]
        given["content"] = message.content or (None if spelling.none_beside_calls else "")
    return given | {"content": [{"type": "text", "text": message.content}]} if spelling.content_in_parts else given


def _present(**values: str) -> dict[str, str]:
    return {key: value for key, value in values.items() if value}


def _call(call: ToolCall, as_text: bool) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
    return {**_present(id=call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}


def left_out(template: Template, chat: Chat, *, reply: bool, context: bool = True) -> Iterator[str]:
    """Yields the parts of a chat for which a template has no place, by rendering it with a mark in each.

    With `reply`, the last message is one to learn, and the rest is its context. Templates drop the reasoning of
    earlier replies on purpose, so that is not counted.
    """
    parts: list[tuple[str, bool]] = []

    def marked(part: str, *, last: bool = False) -> str:
        parts.append((part, last))
        return mark(len(parts) - 1)

    def stand_in(message: Message, last: bool) -> Message:
        inline, rest = inline_reasoning(message.content) if message.role == "assistant" else ("", message.content)
        kind = "the text beside a tool call" if message.calls else f"a {message.role} message".replace("a a", "an a")
        content = marked(kind, last=last) if rest.strip() else rest
        if inline and last:
            content = f"{THINK}\n{marked(REASONING, last=True)}\n{END_THINK}\n\n{content}"
        reasoning = marked(REASONING, last=True) if last and message.reasoning.strip() else ""
        calls = (
            replace(call, name=marked("several tool calls in one reply" if at else "tool calls", last=last))
            for at, call in enumerate(message.calls)
        )
        return replace(message, content=content, reasoning=reasoning, calls=tuple(calls))

    tools = [_renamed(tool, marked(TOOLS)) for tool in chat.tools]
    messages = [stand_in(each, reply and at == len(chat.messages)) for at, each in enumerate(chat.messages, 1)]
    found = _marks_in(template.apply(Chat(messages, tools, chat.variables), generation_prompt=not reply))
    lost = [number for number, (_, last) in enumerate(parts) if number not in found and (last or context)]
    if reply and any(not parts[number][1] for number in lost):  # some templates show a part only before a reply
        found = _marks_in(template.apply(Chat(messages[:-1], tools, chat.variables), generation_prompt=True))
    return (parts[number][0] for number in lost if parts[number][1] or number not in found)


def refuse(lost: Iterable[str]) -> None:
    """A chat is not learned without a part that it has, so the first lost part makes it a bad row."""
    for part in lost:
        raise BadRow(f"the chat template has no place for {part}; choose another --chat-template")
