import io
import json
import sys
from pathlib import Path

import pytest

import shardwise
from shardwise import ShardwiseError
from shardwise.data.readers.prompt_files import read_prompts
from tests.support import models

BRIEF = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]


@pytest.fixture(params=["file", "standard input"])
def prompts(request, tmp_path, monkeypatch):
    def call(name, content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        (tmp_path / name).write_bytes(content)
        return list(read_prompts(tmp_path / name if request.param == "file" else Path("-"), "utf-8"))

    return call


def test_byte_order_marks_are_dropped(prompts):
    assert prompts("a.txt", "\ufeffone\r\n\r\n\ufefftwo\r".encode()) == ["one", "two"]


@pytest.mark.parametrize("codec", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused(prompts, codec):
    with pytest.raises(ShardwiseError, match=r"(?s)(a\.txt|^standard input) is not utf-8.*--encoding"):
        prompts("a.txt", ("café\n" if codec == "cp1252" else "tea\n").encode(codec))


def test_system_is_used_and_other_keys_are_named(prompts, caplog):
    rows = [{"prompt": "Hi", "System": "Be brief"}, {"messages": BRIEF[1:], "system": "Be brief"}]
    lines = [*map(json.dumps, rows), '{"prompt": 3.50, "system": "", "answer": "b"}']
    assert prompts("a.jsonl", "\n".join(lines).encode()) == [BRIEF, BRIEF, "3.50"]
    assert "'answer'" in caplog.text


def test_a_table_without_its_ending_gets_a_note(prompts, caplog):
    assert prompts("a.txt", b"prompt,system\nHi,Be brief\n") == ["prompt,system", "Hi,Be brief"]
    assert "looks like a table" in caplog.text


def test_what_the_model_does_not_see_of_a_prompt_is_named_once(checkpoint, caplog):
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    lm = shardwise.load(checkpoint("gpt2"), tokenizer=tokenizer)
    lm.generate([[BRIEF[0], BRIEF[1] | {"thinking": "Hm"}]] * 2, max_new_tokens=1)
    assert caplog.text.count("leaves out a system message") == caplog.text.count("'thinking'") == 1
