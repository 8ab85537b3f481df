"""Rearranges a prompt, as an API's client sent it, for a template that has no place for it as it stands."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import combinations, takewhile

from shardwise.data.chat.template import NO_PARAMETERS
from shardwise.data.readers.rows import Chat, Message


def rearranged(chat: Chat) -> Iterator[Chat]:
    """Yields other forms of the chat that say the same, with the fewest changes first."""
    repairs = [each for each in (_one_system, _whole_tools, _one_call_each, _text_as_reasoning) if each(chat) != chat]
    for count in range(1, len(repairs) + 1):
        for chosen in combinations(repairs, count):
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
