"""Reads the tool calls in a reply's text, in the form that was learned from the model's template."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import regex

from shardwise.compat import Tokenizer
from shardwise.data.chat.reply_form import PIECE, CallForm
from shardwise.data.forms.tools import calls_of
from shardwise.data.readers.rows import BadRow, ToolCall
from shardwise.tasks.generation.schema import kinds_allowed

GAP = r"\s{0,16}"
"""White space at a mark is free. The limit bounds the text that a stream holds back."""
VARIABLE = r"\b(?:\d+|number)\b"
"""In the form of a call, these are the sample's own id, index or type."""
Tools = Mapping[str, Mapping[str, Any]]
"""Maps each tool's name to its definition."""
_NOT_A_CALL = (ValueError, LookupError, RecursionError, BadRow)
_ENVELOPE = r'\s*"name":\s*"\Z'
# Models are known to write these parts of their forms in other ways too.
_AS_WRITTEN = {
    "<|channel|>commentary to=functions.": r"(?:<\|channel\|>\w{1,16})? ?to=functions\.",
    " <|constrain|>json<|message|>": r"[^{]{0,64}<\|message\|>",
    "<tool_call>\n<function=": rf"(?:<tool_call>{GAP})?<function=",
    "functions.": r"(?:functions\.)?",
    **dict.fromkeys(("[ARGS]", "[CALL_ID]123456789[ARGS]"), r"(?:\[CALL_ID\]\w+)?\[ARGS\]"),
}
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}", "=": ":"}
_ESCAPES = {"\\'": "'", '"': '\\"'}


def by_name(tools: Iterable[Mapping[str, Any]]) -> Tools:
    return {tool["function"]["name"]: tool["function"] for tool in tools}


def loose(mark: str) -> str:
    """Returns a pattern for a mark, with any white space between its pieces."""
    pieces = regex.findall("|".join([*map(regex.escape, _AS_WRITTEN), PIECE]), mark)
    return GAP.join(
        r"[\w.-]{1,64}" if regex.fullmatch(VARIABLE, piece) else _AS_WRITTEN.get(piece) or regex.escape(piece)
        for piece in pieces
        if not piece.isspace()
    )


def _expect(pattern: str, text: str, at: int) -> Any:
    if not (found := regex.compile(GAP + pattern).match(text, at)):
        raise ValueError("the text departs from the form")
    return found


def _literal(text: str, at: int, quote: str) -> tuple[Any, int]:
    """Reads a value in JSON, in Python, or with bare keys and `quote` around strings. Returns it and where it ends."""
    raw = regex.escape(quote) if len(quote) > 1 else "(?!)"
    lexeme = regex.compile(
        rf"""\s*(?:{raw}(?P<raw>.*?){raw}|(?P<q>["'])(?P<string>(?:\\.|(?!(?P=q))[^\\])*+)(?P=q)"""
        r"|(?P<key>[\w$@][\w$@. -]{0,200}+)(?=[:=])|(?P<other>[\w.+-]+|[][{}(),:=]))",
        regex.DOTALL,
    )
    parts, depth = [], 0
    while found := lexeme.match(text, at):
        at, other = found.end(), found["other"]
        if found["string"] is not None:
            parts.append('"' + regex.sub(r'\\.|"', lambda each: _ESCAPES.get(each[0], each[0]), found["string"]) + '"')
        else:
            parts.append(_AS_JSON.get(other, other) or json.dumps(found["raw"] or (found["key"] or "").strip()))
        depth += (parts[-1] in "[{") - (parts[-1] in "]}")
        if not depth:
            break
    value = json.loads(" ".join(parts), strict=False)
    json.dumps(value, allow_nan=False)  # no client could read NaN or an infinity
    return value, at


def _typed(text: str, tool: Mapping[str, Any], key: str) -> Any:
    """Reads an argument that has no quotes. It is a string, unless it spells another value that the schema allows."""
    with suppress(*_NOT_A_CALL):
        value, end = _literal(text, 0, "")
        is_other_value = not (isinstance(value, str) or text[end:].strip())
        if is_other_value and kinds_allowed({"const": value}) <= kinds_of(tool, key):
            return value
    return text


def kinds_of(tool: Mapping[str, Any], key: str) -> set[str]:
    """Returns the JSON types that a tool allows for an argument, which are all of them if it does not say."""
    try:
        return kinds_allowed(tool["parameters"]["properties"][key], tool["parameters"])
    except (LookupError, TypeError, AttributeError, RecursionError):
        return kinds_allowed({})


class CallReader:
    def __init__(self, form: CallForm, tools: Tools) -> None:
        self._form, self._tools = form, tools
        # Where the name is inside the JSON too, the object is read whole, so that its keys may come in any order.
        self._opening, self._is_object = regex.subn(_ENVELOPE, "", form.opening)
        self.is_bare = not regex.search(r"\w", self._opening)
        """With no mark, a call counts only at the start of the answer, and only if it names one of the tools."""
        self.opening = (GAP if "\n" in form.opening + form.after_name + form.before_key else "") + loose(self._opening)
        """A template that puts calls on lines of their own also puts white space before them."""

    def read(self, text: str, at: int) -> Iterator[tuple[Sequence[ToolCall], int]]:
        """Yields each whole call of the run that begins here, with the place up to which the text is then used."""
        form, lead = self._form, self._opening
        with suppress(*_NOT_A_CALL):
            while True:
                given, at = self._call(text, _expect(loose(lead), text, at).end())
                if given.get("name") == "" or (self.is_bare and given["name"] not in self._tools):
                    return
                ended = form.ending and regex.compile(GAP + loose(form.ending)).match(text, at)
                yield calls_of(given), ended.end() if ended else at
                if form.between is None:
                    return
                lead = regex.sub(_ENVELOPE, "", form.between)

    def _call(self, text: str, at: int) -> tuple[Any, int]:
        form = self._form
        if self._is_object:
            given, at = _literal(text, at - 1, form.quote)
            return given, _expect(loose(form.closing[form.closing.rindex("}") :]), text, at - 1).end()
        named = _expect(r"""([^\s<>"'{(\[]{1,200})""" + GAP + loose(form.after_name), text, at)
        if form.quote and form.after_name.rstrip().endswith(("{", "(")):  # the literal takes both of its brackets
            arguments, at = _literal(text, named.end() - 1, form.quote)
            at -= 1
        else:
            arguments, at = self._pairs(text, named.end(), self._tools.get(named[1], {}))
        return {"name": named[1], "arguments": arguments}, _expect(loose(form.closing), text, at).end()

    def _pairs(self, text: str, at: int, tool: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """A value ends at the first mark after which the form goes on, so it may hold such marks itself."""
        form, arguments = self._form, {}
        goes_on = f"(?:{loose(form.separator + form.before_key)}|{loose(form.closing)})"
        # Only the white space that the template puts around a value is not part of it.
        before, after = regex.search(r"\s*\Z", form.before_value)[0], regex.match(r"\s*", form.after_value)[0]
        pair = regex.compile(
            rf"{GAP}(?:{loose(form.separator)})?{GAP}{loose(form.before_key)}(?P<key>[^\n<>]{{1,200}}?){GAP}"
            rf"(?:(?P<string>{loose(form.before_string)})|{loose(form.before_value)})(?:{before})?"
            rf"(?P<value>(?s:.*?))(?:{after})?(?(string){loose(form.quote)}){loose(form.after_value)}(?={GAP}{goes_on})"
        )
        while not regex.compile(GAP + loose(form.closing)).match(text, at) and (found := pair.match(text, at)):
            key, value, at = found["key"], found["value"], found.end()
            if form.before_string == form.before_value:
                value = _typed(value, tool, key)
            elif found["string"] is None:
                value = _typed(value, {}, key)
            arguments[key] = value
        return arguments, at


class DeclaredReader:
    """Reads calls with the tokenizer's response template, through transformers' parser."""

    is_bare = False

    def __init__(self, tokenizer: Tokenizer, field: Mapping[str, Any], tools: Tools) -> None:
        def pattern(side: str, default: str) -> str:
            marks = field.get(side) or ()
            spelled = "|".join(map(regex.escape, [marks] if isinstance(marks, str) else marks))
            return f"(?s:{spelled or field.get(f'{side}_pattern', default)})"

        self._tokenizer, self._tools = tokenizer, tools
        self.opening, self._closing = GAP + pattern("open", "(?!)"), pattern("close", r"\Z")

    def read(self, text: str, at: int) -> Iterator[tuple[Sequence[ToolCall], int]]:
        with suppress(*_NOT_A_CALL, TypeError):
            end = _expect(f"{self.opening}(?s:.*?){self._closing}", text, at).end()
            calls = calls_of(self._tokenizer.parse_response(text[at:end], prefix="")["tool_calls"])
            yield list(map(self._with_types, calls)), end

    def _with_types(self, call: ToolCall) -> ToolCall:
        tool, arguments = self._tools.get(call.name, {}), dict(call.arguments)
        for key, value in call.arguments.items():
            if isinstance(value, str) and "string" not in kinds_of(tool, key):
                arguments[key] = _typed(value, tool, key)
        return ToolCall(call.name, arguments)
