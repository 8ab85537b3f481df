"""Learns how a model marks its reasoning and tool calls, by rendering known replies with its chat template."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwise.data.chat.template import SAMPLE_TOOL, Template, mark
from shardwise.data.forms.messages import END_THINK, THINK
from shardwise.data.readers.rows import BadRow, Chat, Message, ToolCall
from shardwise.runtime.examples import shared_length

PIECE = r"<[^<>]*>?|\[/?[A-Z_]+\]|\w+|[\s\S]"
"""Marks are compared a tag or a word at a time, as two tags may begin alike."""
_QUESTION, _THOUGHT, _ANSWER, NAME = map(mark, range(4))
# A sample call has one string and two numbers, which show how each kind of value is written.
_ARGUMENTS = {mark(4): mark(5), mark(6): int(mark(7)), mark(8): int(mark(9))}
_CALL = ToolCall(NAME, _ARGUMENTS, "123456789")


@dataclass(frozen=True)
class ReasoningForm:
    opening: str
    """If this is empty, every reply begins with reasoning."""
    closing: str
    before_answer: str = ""
    """Some models write each part of a reply in a channel of its own, and this opens the answer's."""
    frames: tuple[str, ...] = ()
    """These also stand between the channels, and belong to no part."""


@dataclass(frozen=True)
class CallForm:
    """Holds the template's text around each part of a tool call. The parser and the grammar are both made from it."""

    opening: str
    after_name: str
    before_key: str
    before_string: str
    """This stands between a key and a string, and `before_value` between a key and any other value."""
    before_value: str
    quote: str
    """This ends a string. Forms like XML have none, and leave the types of values to the tool's schema."""
    after_value: str
    separator: str
    closing: str
    between: str | None
    """This leads from one call's closing to the next one's name. It is None if a reply has only one call."""
    ending: str


@dataclass(frozen=True)
class ReplyForm:
    reasoning: ReasoningForm | None = None
    calls: tuple[CallForm, ...] = ()
    """The first form is the template's own."""
    header: str = ""
    """The template writes this between a user's message and the reply."""
    declared: Mapping[str, Any] | None = None
    """This is the field for tool calls in the tokenizer's response template."""


# Templates often drop reasoning, so that no rendering shows its marks.
_CHANNELS = (
    ReasoningForm(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        ("<|start|>assistant", "<|channel|>commentary<|message|>"),
    ),
    ReasoningForm(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
)
_BLOCKS = (
    ReasoningForm("<|channel>thought", "<channel|>"),
    ReasoningForm("[THINK]", "[/THINK]"),
    ReasoningForm(THINK, END_THINK),
)
# gpt-oss writes the header of a call in another order than its template, and Llama 4 also writes calls as Python.
_HARMONY = {"opening": "<|channel|>commentary to=functions.", "after_name": " <|constrain|>json<|message|>{"}
_PYTHON = CallForm("[", "(", "", '="', "=", '"', "", ", ", ")", ", ", "]")


def learn_reply_form(template: Template, end_tokens: Collection[str]) -> ReplyForm:
    """The tokenizer's response template comes first, where it has one. `end_tokens` are those that end a reply."""
    fields = (getattr(template.tokenizer, "response_template", None) or {}).get("fields", {})
    prompt = _rendered(template)
    plain, _, after_answer = _rendered(template, _ANSWER).partition(_ANSWER)
    added = "".join(template.tokenizer.get_added_vocab())
    reasoning = _declared_reasoning(fields) or _found(_CHANNELS + _BLOCKS, template.source)
    reasoning = reasoning or _reasoning(template, prompt, plain) or _found(_BLOCKS, added)
    header = _common(prompt, plain)
    if reasoning and not reasoning.before_answer:
        header = header.partition(reasoning.opening)[0].partition(reasoning.closing)[0]

    def calls(count: int) -> str:
        """Returns only what the model writes for these calls."""
        text = _rendered(template, "", calls=(_CALL,) * count)
        text = text[len(_common(text, plain)) :].removesuffix(after_answer)
        text = text.rpartition(reasoning.closing)[2] if reasoning else text
        return min([text, *(text.partition(token)[0] for token in end_tokens if token)], key=len).strip()

    forms = list(filter(None, [_call_form(calls(1), calls(2))]))
    if forms and forms[0].after_name.startswith("<|channel|>"):
        forms = [replace(forms[0], **_HARMONY)]
    if "<|python_start|>" in added:
        forms.append(_PYTHON)
    return ReplyForm(reasoning, tuple(forms), header.strip(), fields.get("tool_calls"))


def _rendered(template: Template, content: str | None = None, reasoning: str = "", calls: Sequence[Any] = ()) -> str:
    """Returns what follows a question: a reply, or without `content` the prompt for one."""
    reply = [] if content is None else [Message("assistant", content, False, reasoning, tuple(calls))]
    tools = [SAMPLE_TOOL] if calls else []
    chat = Chat([Message("user", _QUESTION, False), *reply], tools, {"enable_thinking": True, "thinking": True})
    try:
        return template.apply(template.adapted(chat), generation_prompt=not reply).partition(_QUESTION)[2]
    except BadRow:
        return ""


def _common(one: str, other: str, *, at_end: bool = False) -> str:
    """Returns the whole pieces with which both texts begin, or end."""
    step = -1 if at_end else 1
    pieces = re.findall(PIECE, one)[::step]
    return "".join(pieces[: shared_length(pieces, re.findall(PIECE, other)[::step])][::step])


def _around(text: str, *marks: str) -> list[str]:
    """Returns the texts before, between and after these marks, or nothing unless all are there in this order."""
    found = re.fullmatch("(.*?)".join(["", *marks, ""]), text, re.DOTALL)
    return list(found.groups()) if found else []


def _declared_reasoning(fields: Mapping[str, Any]) -> ReasoningForm | None:
    """A response template's marks are taken if they are plain text. Patterns are left for rendering to show."""
    field: Any = next((fields[name] for name in ("reasoning_content", "thinking", "reasoning") if name in fields), {})
    marks = [field.get("open"), field.get("close")]
    if not all(isinstance(each, str) for each in marks) or {"open", "open_pattern"} & fields.get("content", {}).keys():
        return None
    return ReasoningForm(*(each.strip() for each in marks))


def _found(forms: Sequence[ReasoningForm], text: str) -> ReasoningForm | None:
    """Returns the form whose first or last tag is in the text."""
    return next((form for form in forms if re.findall(PIECE, form.opening)[0] in text or form.closing in text), None)


def _reasoning(template: Template, prompt: str, plain: str) -> ReasoningForm | None:
    if not (parts := _around(_rendered(template, _ANSWER, _THOUGHT), _THOUGHT, _ANSWER)):
        return None
    lead, middle = parts[0].rstrip(), parts[1].strip()
    # The prompt and a plain reply may both open the reasoning too, so its last piece is never the header's.
    header = _common(_common(prompt, plain), "".join(re.findall(PIECE, lead)[:-1]))
    before_answer = plain[len(header) :].strip()
    if before_answer == middle or not middle.endswith(before_answer):
        before_answer = ""
    opening, closing = lead[len(header) :].strip(), middle.removesuffix(before_answer).strip()
    return ReasoningForm(opening, closing, before_answer) if opening and closing else None


def _call_form(one: str, two: str) -> CallForm | None:
    """Takes apart the texts of one sample call and of two."""
    parts = _around(one, NAME, *(str(each) for pair in _ARGUMENTS.items() for each in pair))
    if not parts or not parts[0]:
        return None
    opening, first, before_string, after_string, before_value, following, _, last = parts
    after_value = _common(following, last)
    following, closing = following.removeprefix(after_value), last.removeprefix(after_value)
    before_key, between, ending = _common(first, following, at_end=True), None, ""
    if parts := _around(two, mark(9), NAME):
        rest = parts[1].removeprefix(after_value)
        shared = _common(rest, closing)
        closing, between, ending = shared, rest.removeprefix(shared), closing.removeprefix(shared)
    return CallForm(
        *(opening, first.removesuffix(before_key), before_key, before_string, before_value),
        quote=after_string.removesuffix(after_value + following),
        after_value=after_value,
        separator=following.removesuffix(before_key),
        closing=closing,
        between=between,
        ending=ending,
    )
