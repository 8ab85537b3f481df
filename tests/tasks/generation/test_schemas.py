"""Schemas that are large, or have a `oneOf`."""

import json
import random

import jsonschema
import pytest

import shardwise
from shardwise import ShardwiseError

FLAG = {"type": "boolean"}


def needing(*keys, **more):
    return {"properties": dict.fromkeys(keys, FLAG), "required": list(keys), **more}


def tagged(name, **more):
    return {"type": "object", "properties": {"k": {"const": name}}, "additionalProperties": False, **more}


ONE_OFS = {
    "required keys": {"type": "object", "oneOf": [needing("a"), needing("b")]},
    "either key": {
        "type": "object",
        "properties": {"a": FLAG, "b": FLAG},
        "additionalProperties": False,
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "closed objects": {"oneOf": [needing("a", additionalProperties=False), needing("a", "b")]},
    "pydantic's union": {
        "$defs": {"A": tagged("a"), "B": tagged("b", required=["k"])},
        "properties": {"x": {"oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}, {"type": "null"}]}},
        "type": "object",
        "required": ["x"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def lm(checkpoint):
    return shardwise.load(checkpoint("gpt2"), device="cpu")


@pytest.mark.parametrize("name", ONE_OFS)
def test_answers_match_exactly_one_branch_and_each_branch_is_reached(lm, name):
    schema, options = ONE_OFS[name], {"do_sample": True, "temperature": 50, "top_k": 0, "num_return_sequences": 24}
    found = lm.generate("a", json_schema=schema, seed=0, max_new_tokens=30, **options)[0]
    values = [json.loads(each.text) for each in found if each.finish_reason == "stop"]
    for value in values:
        jsonschema.validate(value, schema)
    assert len({json.dumps(value).replace("false", "true") for value in values}) >= 2


@pytest.mark.parametrize(
    ("schema", "remedy"),
    [
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "Write anyOf"),
        ({"type": "object", "oneOf": [needing("a"), needing("a", "b")]}, "Write anyOf"),
        ({"type": "object", "properties": {f"k{at}": FLAG for at in range(2100)}}, "properties required"),
        ({"const": "a" * 2**20}, "at most 1"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
    ],
)
def test_refusals_give_remedies_that_a_user_can_follow(lm, schema, remedy):
    with pytest.raises(ShardwiseError, match=remedy):
        lm.generate("a", json_schema=schema, max_new_tokens=4)


def test_the_plan_counts_a_large_schema_for_each_row(lm):
    codes = [f"{code:08}" for code in random.Random(0).sample(range(10**8), 5000)]

    def buffers(schema):
        found = lm.generate(["a"] * 16, json_schema=schema, max_new_tokens=11)
        assert json.loads(found[0][0].text) in schema["enum"]
        return lm.plan.memory_by_use["cpu"]["buffers"]

    # Each row has two matchers, and a matcher is about as large as the schema's text.
    assert buffers({"enum": codes}) - buffers({"enum": codes[:2]}) > 16 * 2 * 50_000


def test_fewer_beams_than_were_asked_for_get_a_note(lm, caplog):
    found = lm.generate("a", json_schema=FLAG, num_beams=4, num_return_sequences=4, max_new_tokens=8)[0]
    assert sorted(each.text for each in found) == ["false", "true"]
    assert "For 1 of 1 prompts the search found fewer completions" in caplog.text


def test_the_models_own_stop_strings_do_not_cut_json(lm, monkeypatch):
    monkeypatch.setattr(lm._session.spec.generation_config, "stop_strings", [","])
    assert lm.generate("a", json_schema={"const": [1, 2]})[0][0].text == "[1, 2]"


def test_stop_strings_have_a_limit(lm):
    stop = [f"<{number}>" for number in range(1001)]
    assert lm.generate("a", stop=stop[1:], max_new_tokens=3) == lm.generate("a", max_new_tokens=3)
    with pytest.raises(ShardwiseError, match="at most 1,000"):
        lm.generate("a", stop=stop)
