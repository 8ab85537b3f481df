"""Finds the parts of a chat for which a template has no place, by rendering it with a mark in each."""

from collections.abc import Iterator
from dataclasses import replace

from shardwise.data.chat.template import Template, mark, marks_in, renamed
from shardwise.data.forms.messages import END_THINK, THINK, inline_reasoning
from shardwise.data.readers.rows import Chat, Message

TOOLS, REASONING = "tool definitions", "a reply's reasoning"


def left_out(template: Template, chat: Chat, *, reply: bool, context: bool = True) -> Iterator[str]:
    """Yields the lost parts. With `reply`, the last message is one to learn, and the rest is its context.

    Templates drop the reasoning of earlier replies on purpose, so that is not counted.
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

    tools = [renamed(tool, marked(TOOLS)) for tool in chat.tools]
    messages = [stand_in(each, reply and at == len(chat.messages)) for at, each in enumerate(chat.messages, 1)]
    found = marks_in(template.apply(Chat(messages, tools, chat.variables), generation_prompt=not reply))
    lost = [number for number, (_, last) in enumerate(parts) if number not in found and (last or context)]
    if reply and any(not parts[number][1] for number in lost):  # some templates show a part only before a reply
        found = marks_in(template.apply(Chat(messages[:-1], tools, chat.variables), generation_prompt=True))
    return (parts[number][0] for number in lost if parts[number][1] or number not in found)
