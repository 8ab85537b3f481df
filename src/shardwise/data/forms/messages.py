"""Reads chat messages, with their reasoning, tool calls and typed parts."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwise.data.forms.tools import calls_of, tools_of
from shardwise.data.forms.values import OF_AN_API, list_of, parsed, refuse_media, text_of, truth_of
from shardwise.data.readers.rows import BadRow, Chat, Message, ToolCall
from shardwise.data.remarks import Remarks, plain
from shardwise.errors import some_of

_CALL = "function_call"
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", _CALL, "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_call_output", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
REJECTED = "label: false"
THINK, END_THINK = "<think>", "</think>"


def chat_of(messages: Iterable[Message], row: Mapping[str, Any]) -> Chat:
    """Makes a chat of these messages, with the row's `tools` and `chat_template_kwargs`."""
    variables = parsed(row.get("chat_template_kwargs") or "{}", "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise BadRow("its chat_template_kwargs are not a JSON object")
    return Chat(_with_calls_matched(messages), tools_of(row.get("tools", ())), variables)


def _with_calls_matched(messages: Iterable[Message]) -> list[Message]:
    """Calls that follow a reply join it.

    Each result learns the name of its call, which some templates print, and takes its call's place in the order,
    which is all that others show.
    """
    joined: list[Message] = []
    open_calls: dict[int, ToolCall] = {}
    answered: list[int] = []  # the numbers of the calls whose results end `joined`
    for message in messages:
        if message.calls and not (message.content or message.reasoning) and joined and joined[-1].role == "assistant":
            if message.supervised != joined[-1].supervised:
                raise BadRow("a reply and the tool call after it make one turn, and only one of them has weight 0")
            message = replace(joined[-1], calls=joined.pop().calls + message.calls)
        if (given := message.answers) and open_calls:
            number = next((at for at, each in open_calls.items() if given.id and each.id == given.id), min(open_calls))
            call, later = open_calls.pop(number), sum(each > number for each in answered)
            answers = ToolCall(given.name or call.name, {}, given.id or call.id)
            joined.insert(len(joined) - later, replace(message, answers=answers))
            answered.append(number)
        else:
            open_calls = dict(enumerate(message.calls)) if message.role == "assistant" else open_calls
            joined.append(message)
            answered = []
    return joined


def inline_reasoning(content: str) -> tuple[str, str]:
    """Returns the reasoning with which a reply begins, if it does, and the rest."""
    before, end, after = content.partition(END_THINK)
    if not (end and before.lstrip().startswith(THINK)):
        return "", content
    return before.lstrip().removeprefix(THINK).strip(), after.lstrip()


def messages_of(value: Any, remarks: Remarks, *, to_learn: bool = True) -> list[Message]:
    items = (each for item in list_of(value, "conversation") for each in _with_results_apart(item))
    return [message_of(item, remarks, to_learn=to_learn) for item in items]


def role_of(item: Any) -> str | None:
    """Returns the role of a message in any of the spellings that are read, or None if it is no message."""
    with suppress(BadRow):
        return message_of(item, Remarks()).role
    return None


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(role_of, value))


def last_turn(prompt: Sequence[Any]) -> int:
    """Finds where the assistant's closing turn begins. It may be several messages, as when a call follows a reply."""
    end = len(prompt)
    while end and role_of(prompt[end - 1]) == "assistant":
        end -= 1
    return end


def reference_of(given: Any, remarks: Remarks) -> Any:
    """Gives the text of a plain reply. Any other, such as one that calls tools, stays as the row has it."""
    if are_messages(turns := [given] if isinstance(given, Mapping) else given):
        first, *others = messages_of(turns, remarks)
        return turns if others or first.calls else first.content
    return given if isinstance(given, bool | list | Mapping) else text_of(given, "completion", remarks)


def _with_results_apart(item: Any) -> list[Any]:
    """Anthropic's format has tools' results as parts of the user's message."""
    parts = item.get("content") if isinstance(item, Mapping) else None
    parts = parts if isinstance(parts, list) else []
    results = [part for part in parts if isinstance(part, Mapping) and part.get("type") == "tool_result"]
    apart = [
        {"role": "tool", "content": each.get("content", ""), "tool_call_id": each.get("tool_use_id")}
        for each in results
    ]
    rest = [part for part in parts if part not in results]
    return [*apart, *[{**item, "content": rest}] * bool(rest)] if results else [item]


class Fields:
    """Holds the values of a message or a prompt's row, by keys in any letter case. Those never taken get a note."""

    def __init__(self, item: Mapping[Any, Any]) -> None:
        self.left = {plain(key): (key, value) for key, value in item.items() if value is not None}
        self.repeated = [pair for pair in item.items() if self.left.get(plain(pair[0]), pair)[0] != pair[0]]

    def get(self, name: str) -> Any:
        return self.left.get(name, (name, None))[1]

    def take(self, *names: str) -> Any:
        return next((self.left.pop(name)[1] for name in names if name in self.left), None)


def message_of(item: Any, remarks: Remarks, *, to_learn: bool = True, read_elsewhere: Collection[str] = ()) -> Message:
    """Unless `to_learn`, the message is context, and gets no loss whatever its role."""
    if not isinstance(item, Mapping):
        raise BadRow(f"the message {item!r:.40} has no role and content")
    refuse_media(item.items(), "a message")
    fields = Fields(item)
    names, given = list(fields.left), fields.take("role", "from")
    if given is None and str(fields.get("type")).startswith(_CALL):  # an item of OpenAI's Responses API
        given = fields.take("type")
    content = fields.take("content", "value", "text", "output")
    if given == _CALL and content is None:
        content, fields = item, Fields({})
    if given is None or (content is None and not {"tool_calls", _CALL, *_REASONING} & set(names)):
        raise BadRow(f"a message needs a role and content, and has {some_of(names, 6) or 'nothing'}")
    if plain(given) not in _ROLES:
        raise BadRow(f"the role {str(given)[:60]!r} is unknown; use system, user, assistant or tool")
    role = _ROLES[plain(given)]
    if role == "assistant":
        message = _reply(content, fields, remarks, is_call=plain(given).endswith("_call"))
    elif role == "tool":
        call = ToolCall(str(fields.take("name") or ""), {}, str(fields.take("tool_call_id", "call_id") or ""))
        message = Message(role, _result(content, remarks), False, answers=call)
    else:
        message = Message(role, text_of(content, "message", remarks), False)
    if to_learn and _is_learned(role, fields, remarks):
        message = replace(message, supervised=True)
    left = (pair for name, pair in fields.left.items() if name not in (*read_elsewhere, *OF_AN_API[1:]))
    remarks.unused([*left, *fields.repeated], "a message's ")
    return message


def _is_learned(role: str, fields: Fields, remarks: Remarks) -> bool:
    learned = role == "assistant"
    for name in ("weight", "loss_weight"):
        if fields.get(name) in ((0, 1) if learned else (0,)):
            learned &= fields.take(name) == 1
    if learned and truth_of(fields.get("label")) is not None and not truth_of(fields.take("label")):
        remarks.rejected_replies += 1
        return False
    return learned


def _result(content: Any, remarks: Remarks) -> str:
    """A tool's result may be any JSON value."""
    is_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if isinstance(content, Mapping | list | bool) and not (is_parts and content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return text_of(content, "tool's result", remarks)


def _reply(content: Any, fields: Fields, remarks: Remarks, *, is_call: bool) -> Message:
    thoughts = [fields.take(name) for name in _REASONING if isinstance(fields.get(name), str | list)]
    reasoning = next(filter(None, (text_of(each, "reasoning", remarks) for each in thoughts)), "")
    calls = [call for name in ("tool_calls", _CALL) if name in fields.left for call in calls_of(fields.take(name))]
    if is_call:
        inline, content = inline_reasoning(content) if isinstance(content, str) else ("", content)
        return Message("assistant", "", False, reasoning or inline, (*calls, *calls_of(content)))
    if isinstance(content, list):
        parts, content = content, []
        for part in parts:
            kind = plain(part.get("type")) if isinstance(part, Mapping) else "text"
            if kind in _REASONING:
                key = next((key for key in (kind, "value", "text", "content") if part.get(key)), None)
                reasoning += text_of(part[key], "reasoning", remarks) if key else ""
                remarks.unused(part.items(), "a reasoning part's ", besides=(*OF_AN_API, key))
            elif kind in ("tool_call", "tool_use", _CALL):
                calls += calls_of(part.get("value") or part.get(kind) or part)
            else:
                content.append(part)
    return Message(
        "assistant", "" if content is None else text_of(content, "message", remarks), False, reasoning, tuple(calls)
    )
