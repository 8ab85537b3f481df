"""Tools, calls and reasoning in the spellings of other programs."""

import pytest

from shardwise.data.forms.messages import chat_of, messages_of
from shardwise.data.forms.preferences import choice_of
from shardwise.data.readers.rows import BadRow
from shardwise.data.remarks import Remarks


def turn(role, content=None, **others):
    return {"role": role, "content": content, **others}


def chat(*messages, **row):
    return chat_of(messages_of([turn("user", "Q"), *messages], Remarks()), row)


@pytest.mark.parametrize("key", ["arguments", "parameters", "input", "args"])
def test_a_call_keeps_its_arguments(key):
    assert chat(turn("assistant", tool_calls=[{"name": "f", key: {"x": 1}}])).messages[1].calls[0].arguments == {"x": 1}


def test_a_call_whose_arguments_have_an_unknown_name_is_refused():
    with pytest.raises(BadRow, match="has no arguments, but has kwargs"):
        chat(turn("assistant", tool_calls=[{"name": "f", "kwargs": {"x": 1}}]))


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_tool_keeps_its_schema(key):
    expected = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    assert chat(tools=[{"name": "f", key: {"type": "object"}}]).tools == [expected]


@pytest.mark.parametrize("key", ["reasoning", "text", "value", "content"])
def test_a_part_keeps_its_reasoning(key):
    assert chat(turn("assistant", [{"type": "reasoning", key: "so"}])).messages[1].reasoning == "so"


@pytest.mark.parametrize("weights", [(0, 1), (1, 0)])
def test_half_a_turn_cannot_be_left_out_of_the_loss(weights):
    with pytest.raises(BadRow, match="make one turn"):
        chat(
            turn("assistant", "A", weight=weights[0]), turn("assistant", tool_calls=[{"name": "f"}], weight=weights[1])
        )


def test_results_come_in_the_order_of_their_calls():
    calling = turn("assistant", tool_calls=[{"name": "f", "id": each} for each in "abc"])
    results = [turn("tool", each.upper(), tool_call_id=each) for each in "cab"]
    assert [each.content for each in chat(calling, *results, calling, *results).messages] == ["Q", *["", *"ABC"] * 2]


@pytest.mark.parametrize(
    ("prompt", "expected", "noted"),
    [
        ([turn("system", "S"), turn("user", "Q")], "SQ", False),
        ([turn("user", "1"), turn("assistant", "2")], "12Q", False),
        ("Q", "Q", False),
        ("other", "Q", True),
    ],
)
def test_a_prompt_beside_whole_chats_is_used_or_named(prompt, expected, noted):
    sides = {side: [turn("user", "Q"), turn("assistant", side)] for side in ("chosen", "rejected")}
    found = choice_of({"prompt": prompt, **sides}, remarks := Remarks())
    assert "".join(each.content for each in found.chosen.messages) == f"{expected}chosen"
    assert ("'prompt'" in "".join(remarks.lines())) == noted
