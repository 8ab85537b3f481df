"""Whatever the grammar of a reply allows, the parser reads as what was asked for."""

import json
import random

import jsonschema
import pytest

from shardwise.tasks.generation.grammar import Grammar
from shardwise.tasks.generation.schema import Matchers, Schema, schema_vocabulary
from tests.support.replies import expecting, form_of, parsed, tokenizer_for, trl_tokenizer
from tests.tasks.generation.test_replies import CALL, KIMI, OWN, QUICK

_PROPERTIES = {
    "note": {"type": "string"},
    "unit": {"enum": ["c", "1"]},
    "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    "on": {"type": "boolean"},
}
_WEATHER = {"properties": _PROPERTIES, "required": ["unit"], "$defs": {"day": {"enum": [1, "x"]}}}
TOOLS = {"get": {"name": "get"}, "get_weather": {"name": "get_weather", "parameters": _WEATHER}}


class Bound:
    def __init__(self, tokenizer, prompt="", schema=None, tools=TOOLS, **how):
        self.tokenizer = tokenizer
        self.expected = expecting(
            tokenizer, form_of(tokenizer), prompt, [{"function": each} for each in TOOLS.values()]
        )
        vocabulary = schema_vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
        self.schema = Schema(Grammar(self.expected, vocabulary).written(schema, tools, **how), vocabulary)

    def allowed(self, matchers, ids):
        return (~matchers.banned([tuple(ids)], len(self.tokenizer))[0]).nonzero()[:, 0].tolist()

    def allows(self, text):
        ids, matchers = self.tokenizer.encode(text + "<eos>", add_special_tokens=False), Matchers(self.schema)
        return all(token in self.allowed(matchers, ids[:at]) for at, token in enumerate(ids))

    def drawn(self, seed):
        """Draws a reply. Free text is a few letters, and then whichever mark ends it."""
        draw, ids, matchers, end = random.Random(seed), [], Matchers(self.schema), self.tokenizer.eos_token_id
        form = self.expected.form
        marks = [
            form.calls[0].quote.replace("'", '"') + form.calls[0].after_value,
            *([form.reasoning.closing] if form.reasoning else []),
        ]
        waiting = []
        while end not in ids:
            allowed = self.allowed(matchers, ids)
            if len(allowed) > 100 and not waiting:
                is_thinking = not self.tokenizer.decode(ids).count("get")
                waiting = self.tokenizer.encode("ok" + marks[-1 if is_thinking else 0], add_special_tokens=False)
            ids.append(waiting.pop(0) if waiting else draw.choice(allowed))
            assert ids[-1] in allowed and len(ids) < 1500, self.tokenizer.decode(ids)
        return parsed(self.expected, ids[:-1])


@pytest.mark.parametrize("marks", ["special", "text"])
@pytest.mark.parametrize("name", [*QUICK, "kimi", "own", "lfm2_2_5", "deepseekv3_v4"])
def test_a_required_call_is_made_and_fits_its_tool(name, marks):
    own = {"kimi": KIMI, "own": OWN}.get(name)
    bound = Bound(tokenizer_for(own, marks) if own else trl_tokenizer(name, marks), may_answer=False, parallel=True)
    for seed in range(4):
        _, answer, calls = bound.drawn(seed)
        assert calls
        assert not answer
        for called, arguments in calls:
            jsonschema.validate(arguments, TOOLS[called].get("parameters", {"maxProperties": 0}))


@pytest.mark.parametrize("marks", ["special", "added", "text"])
def test_calls_can_be_forbidden_or_limited_to_one(marks):
    tokenizer, call = trl_tokenizer("qwen3", marks), CALL.replace("get-time", "get")
    none, one = (Bound(tokenizer, tools=tools, may_answer=True, parallel=False) for tools in ({}, TOOLS))
    for text, calls in [("1 < 2", 0), ("<think>a</think>\n\nb", 0), (f"So:\n{call}", 1), (f"{call}\n{call}", 2)]:
        assert (none.allows(text), one.allows(text)) == (calls == 0, calls < 2), text
    assert not one.allows(CALL)


def test_json_without_a_mark_is_forbidden_only_at_the_start():
    none, call = Bound(trl_tokenizer("llama3_1"), tools={}, may_answer=True, parallel=True), '{"name": "get"}'
    assert (none.allows(call), none.allows(f"Write {call}"), none.allows('{"a": 1}')) == (False, True, True)


@pytest.mark.parametrize(
    ("name", "prompt", "allowed", "refused"),
    [
        ("qwen3", "", ["42", "<think>\nno\n</think>\n\n42"], ["<think>42", "<think>a</think>b"]),
        ("qwen3", "<think>\n", ["no</think>42"], ["42"]),
        ("qwen3", "<think>\n\n</think>\n\n", ["42"], ["<think>a</think>42"]),
        (
            "gptoss",
            "<|end|><|start|>assistant",
            ["<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>42"],
            ["a"],
        ),
    ],
)
def test_a_schema_binds_the_answer_after_the_reasoning(name, prompt, allowed, refused):
    bound = Bound(trl_tokenizer(name), prompt, {"type": "integer"}, {}, may_answer=True, parallel=True)
    assert not any(map(bound.allows, refused))
    for text in allowed:
        assert bound.allows(text)
        assert json.loads(parsed(bound.expected, bound.tokenizer.encode(text))[1]) == 42
