"""Writes llguidance's grammar of a reply: free reasoning, and then the answer or the calls that a request allows."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from shardwise.data.chat.reply_form import NAME, PIECE, CallForm
from shardwise.tasks.generation.calls import VARIABLE, Tools, kinds_of
from shardwise.tasks.generation.reply import Expected
from shardwise.tasks.generation.schema import json_rule

_ANY = "(?s:.*)"
_SPACE = r"/[ \n]{1,2}/?"
_quoted = partial(json.dumps, ensure_ascii=False)


class Grammar:
    def __init__(self, expected: Expected, vocabulary: Any) -> None:
        self._expected, self._rules = expected, list[str]()
        added = expected.tokenizer.get_added_vocab().items()
        self._special = {text: token for text, token in added if vocabulary.is_special_token(token)}
        """llguidance matches these by their ids, and never as a part of free text."""

    def written(self, schema: Mapping[str, Any] | None, tools: Tools, *, may_answer: bool, parallel: bool) -> str:
        """`tools` are those that may be called. An answer follows `schema`, or without one is any text but a call."""
        form, place = self._expected.form, self._expected.place
        calls = self._calls(form.calls[0], tools, parallel=parallel) if tools else None
        body = [f"{self._literal(form.calls[0].opening)} {calls}"] if calls else []
        if may_answer:
            answer = self._text(form.calls[0], calls) if schema is None else self._rule(json_rule(schema))
            if form.reasoning and (channel := form.reasoning.before_answer):
                tag = re.findall(PIECE, channel)[0]  # a frame that begins with this would open another part
                ends = (f"({self._literal(each)})?" for each in form.reasoning.frames if not each.startswith(tag))
                answer = f"({self._literal(channel)})? {answer} {' '.join(ends)}"
            body.append(answer)
        reasoning = ""
        if form.reasoning and place not in ("closed", "answer"):
            reasoning = f"{self._until(form.reasoning.closing)} {_SPACE}"
            if place == "start":
                reasoning = f"({_SPACE} {self._literal(form.reasoning.opening)} {reasoning})?"
        return "\n".join([f"start: {reasoning} ({' | '.join(body)})", *self._rules])

    def _rule(self, body: str, name: str = "rule", options: str = "") -> str:
        name += f"_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _split(self, text: str) -> list[str]:
        """Returns plain text and special tokens in turn."""
        found = sorted((each for each in self._special if each in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found)) or '(?!)'})", text)

    def _literal(self, text: str) -> str:
        parts = [part for part in self._split(text) if part]
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else _quoted(part) for part in parts)

    def _mark(self, text: str, name: str = "") -> str:
        """Allows a mark of a call's form, with any id or index in place of the sample's."""
        parts = (self._literal(part) for part in re.split(VARIABLE, text.replace(NAME, name)))
        return " /[a-zA-Z0-9]{1,9}/ ".join(parts)

    def _until(self, mark: str) -> str:
        """Allows any text, and then the mark."""
        plain, *rest = self._split(mark)
        ending = f"/{_ANY}/ {self._literal(plain)}"
        if rest:  # free text ends at a special token by itself
            return f"{self._rule(ending, 'TEXT')} {self._literal(''.join(rest))}"
        return self._rule(ending, "text", "[lazy]")

    def _text(self, form: CallForm, calls: str | None) -> str:
        """Allows free text in which no call begins, unless it is one of `calls`."""
        first = re.findall(PIECE, form.opening)[0]
        if not re.search(r"\w", first):  # such a call can only be the whole answer
            return self._rule(f"/{_ANY}/ & ~({_SPACE} {_quoted(form.opening)} /{_ANY}/)", "TEXT")
        text = self._rule(f"/{_ANY}/ & ~(/{_ANY}/ {_quoted(first)} /{_ANY}/)", "TEXT")
        rest = self._mark(form.opening.removeprefix(first))
        return f"({text} | {self._until(first)} {rest} {calls})" if calls else text

    def _calls(self, form: CallForm, tools: Tools, *, parallel: bool) -> str:
        """Allows what follows the opening of the first call."""
        call = self._rule(" | ".join(self._call(form, name, tool) for name, tool in tools.items()))
        more = f"({self._mark(form.between)} {call})*" if parallel and form.between is not None else ""
        return f"{call} {more} {self._mark(form.ending)}"

    def _call(self, form: CallForm, name: str, tool: Mapping[str, Any]) -> str:
        schema = {"type": "object", "additionalProperties": False, **(tool.get("parameters") or {})}
        # Only a strict tool is refused for a keyword that llguidance cannot follow.
        options = dict.fromkeys(("lenient", "coerce_one_of"), not tool.get("strict"))
        after_name, closing = form.after_name, form.closing
        if form.before_key.endswith('"') and "{" in after_name:  # the arguments are a JSON object
            after_name, closing = after_name.rpartition("{")[0], closing.partition("}")[2]
            arguments = self._rule(json_rule(schema, **options))
        else:
            arguments = self._pairs(form, schema, options)
        return f"{_quoted(name)} {self._mark(after_name, name)} {arguments} {self._mark(closing)}"

    def _pairs(self, form: CallForm, schema: dict[str, Any], options: dict[str, bool]) -> str:
        """Goes back from the last argument, with a rule that allows one or more of those seen so far, in order."""
        shared = {part: schema[part] for part in ("$defs", "definitions") if part in schema}
        rule, is_needed = "", False
        for key, own in reversed(schema.get("properties", {}).items()):
            kinds, is_required = kinds_of({"parameters": schema}, key), key in schema.get("required", ())
            value = self._value(form, shared | (own if isinstance(own, dict) else {}), kinds, options)
            pair = f"{self._mark(form.before_key)} {_quoted(key)} {value}"
            if rule:
                pair += f" ({self._mark(form.separator)} {rule}){'' if is_needed else '?'}"
                pair += "" if is_required else f" | {rule}"
            rule, is_needed = self._rule(pair), is_needed or is_required
        return f"{rule}?" if rule and not is_needed else rule

    def _value(self, form: CallForm, schema: dict[str, Any], kinds: set[str], options: dict[str, bool]) -> str:
        """A string that has no escapes is one of an enum's, or any text. Every other value is JSON."""
        ways, end = [], form.quote + form.after_value
        is_raw = "string" in kinds and len(form.quote) != 1
        if is_raw:
            choices = " | ".join(_quoted(each) for each in schema.get("enum", ()) if each and isinstance(each, str))
            text = f"({choices}) {self._literal(end)}" if choices else self._until(end)
            ways.append(f"{self._mark(form.before_string)} {text}")
        if kinds != {"string"} or not is_raw:
            value = self._rule(json_rule(schema, **options))
            ways.append(f"{self._mark(form.before_value)} {value} {self._mark(form.after_value)}")
        return f"({' | '.join(ways)})"
