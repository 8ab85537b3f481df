import io
import json
import sys
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.data.prompt_files import read_prompts
from tests.support import models

BRIEF = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]


@pytest.fixture(params=["file", "standard input"])
def prompts(request, tmp_path, monkeypatch):
    def call(name, content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        (tmp_path / name).write_bytes(content)
        rows = read_prompts(tmp_path / name if request.param == "file" else Path("-"), "utf-8")
        return [row.prompt if row.reference is None else (row.prompt, row.reference) for row in rows]

    return call


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_marks_are_heeded_and_dropped(prompts, codec):
    assert prompts("a.txt", "\ufeffone\r\n\r\n\ufefftwo\r".encode(codec)) == ["one", "two"]


@pytest.mark.parametrize("codec", ["utf-32", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused(prompts, codec):
    with pytest.raises(ShardwiseError, match=r"(?s)(a\.txt|^standard input) is not utf-8.*--encoding"):
        prompts("a.txt", ("café\n" if codec == "cp1252" else "tea\n").encode(codec))


def test_system_is_used_and_other_keys_are_named(prompts, caplog):
    rows = [{"prompt": "Hi", "System": "Be brief"}, {"messages": BRIEF[1:], "system": "Be brief"}]
    lines = [*map(json.dumps, rows), '{"prompt": 3.50, "system": "", "answer": "b"}']
    assert prompts("a.jsonl", "\n".join(lines).encode()) == [BRIEF, BRIEF, "3.50"]
    assert "'answer'" in caplog.text


REPLY = {"role": "assistant", "content": "Hello"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
SHARED = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [*BRIEF, REPLY]}, (BRIEF, "Hello")),
        ({"messages": json.dumps([*BRIEF, REPLY])}, (BRIEF, "Hello")),
        ({"prompt": [*BRIEF, REPLY]}, (BRIEF, "Hello")),
        ({"conversations": SHARED}, (SHARED[:1], "Hello")),
        ({"messages": [*BRIEF, REPLY, BRIEF[1]]}, [*BRIEF, REPLY, BRIEF[1]]),
        ({"messages": [*BRIEF, REPLY, CALL]}, (BRIEF, [REPLY, CALL])),
        ({"messages": [*BRIEF, REPLY], "response": "Hello"}, (BRIEF, "Hello")),
        ({"prompt": "Hi", "messages": [*BRIEF, REPLY]}, (BRIEF, "Hello")),
        ({"prompt": "Hi", "messages": []}, "Hi"),
        ({"prompt": [*BRIEF, REPLY], "completion": " there"}, ([*BRIEF, REPLY], " there")),
        ({"prompt": [*BRIEF, REPLY], "completion": [REPLY]}, (BRIEF, "Hello")),
        ({"prompt": "2+2=", "completion": 4}, ("2+2=", "4")),
        ({"prompt": BRIEF, "Completion": [REPLY]}, (BRIEF, "Hello")),
        ({"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}, ([5, 6], [7])),
        ({"input_ids": [5, 6], "labels": [5, 6]}, [5, 6]),
        ({"input_ids": [5, 6], "labels": [8]}, ([5, 6], [8])),
    ],
)
def test_a_rows_answer_is_kept_out_of_its_prompt(prompts, row, expected, caplog):
    assert prompts("a.jsonl", json.dumps(row).encode()) == [expected]
    assert "not used: 'prompt'" in caplog.text if row.get("messages") and "prompt" in row else not caplog.text


@pytest.mark.parametrize(
    ("row", "cause"), [({"messages": [REPLY]}, "nothing to answer"), ({"prompt": "Hi", "images": ["a.png"]}, "images")]
)
def test_a_row_that_cannot_be_answered_as_it_means_is_refused(prompts, row, cause):
    with pytest.raises(ShardwiseError, match=f"line 1: .*{cause}"):
        prompts("a.jsonl", json.dumps(row).encode())


def test_a_setting_that_a_row_cannot_have_is_named(prompts, caplog):
    assert prompts("a.jsonl", b'{"prompt": "Hi", "max_new_tokens": 3, "batch_size": 3}') == ["Hi"]
    assert "cannot have its own 'batch_size'" in caplog.text and "max_new_tokens" not in caplog.text


def test_a_table_without_its_ending_gets_a_note(prompts, caplog):
    assert prompts("a.txt", b"prompt,system\nHi,Be brief\n") == ["prompt,system", "Hi,Be brief"]
    assert "looks like a table" in caplog.text


def test_what_the_model_does_not_see_of_a_prompt_is_named_once(checkpoint, caplog):
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    lm = shardwise.load(checkpoint("gpt2"), tokenizer=tokenizer)
    lm.generate([[BRIEF[0], BRIEF[1] | {"thinking": "Hm"}]] * 2, max_new_tokens=1)
    assert caplog.text.count("leaves out a system message") == caplog.text.count("'thinking'") == 1
