"""Every key of a row or a message is used, refused or named, and text stays as it was typed."""

import json

import pytest

from shardwise import ShardwiseError
from tests.data.test_examples import chat, with_template
from tests.support.prompts import encode_prompt

HI = chat("u:a", "a:b")


@pytest.mark.parametrize(("key", "value"), [("chosen", "c"), ("label", 0), ("prompt", "c"), ("MESSAGES", "c")])
def test_a_key_without_effect_is_named_once(read, caplog, key, value):
    assert len(read([{key: value} | HI] * 2).shown) == 2
    (note,) = [line for line in caplog.text.splitlines() if f"'{key}'" in line]
    assert "These keys are not used" in note


def test_a_messages_keys_are_named_and_empty_keys_are_not(read, caplog):
    read([HI | {"tools": [], "id": None, "label": True}])
    assert not caplog.text
    reply = {"role": "assistant", "content": [{"type": "text", "text": "b", "cache": 1}]}
    read([{"messages": [reply | {"name": "Ann", "weight": 0.5}]}])
    for key in ("message's 'name'", "message's 'weight'", "part's 'cache'"):
        assert key in caplog.text


def test_a_repeated_key_is_named(read, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "first", "text": "last"}')
    assert "'text (repeated)'" in read(tmp_path / "a.jsonl").summary()


def test_replies_with_a_false_label_are_left_out_and_counted(read):
    rejected = {"role": "assistant", "content": "no", "label": False}
    found = read(
        [
            HI | {"label": False},
            {"prompt": "a", "completion": "b", "Label": "FALSE"},
            {"instruction": "a", "output": "b", "kto_tag": False},
            {"prompt": "a", "completion": "b", "label": True},
            {"text": "a review", "label": False},
            {"messages": [rejected, *HI["messages"]]},
        ]
    )
    assert found.shown == ["a{b$}", "{a review$}", "<|assistant|>no$<|prompter|>a$<|assistant|>{b$}"]
    assert found.tally.dropped == {"label: false": 3}
    assert "left out of the loss: 1" in found.summary()
    assert read([{"prompt": "a", "label": "false"}], columns="completion=label").shown == ["a{false$}"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair.*completion=chosen"),
        (HI | {"tools": [{"name": "tides"}]}, "no place for tool definitions"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "tool calls"),
    ],
)
def test_a_refusal_gives_the_true_cause(read, row, cause):
    with pytest.raises(ShardwiseError, match=cause):
        read([row])


def test_json_numbers_stay_as_typed(read, tmp_path):
    (tmp_path / "a.json").write_text('[{"prompt": 1e3, "completion": 3.50}, {"prompt": 7, "completion": 0.5}]')
    assert read(tmp_path / "a.json").shown == ["1e3{3.50$}", "7{0.5$}"]


@pytest.mark.parametrize(
    ("rows", "shown", "note"),
    [
        ('"Hi\ta\nb\t5"\n', ['"Hi{a$}', 'b{5"$}'], "kept as text"),
        ('a\t"Hi\nb\tc"\n', ['a{"Hi$}', 'b{c"$}'], "kept as text"),
        ('"Hi"\ta\n', ['"Hi"{a$}'], "kept as text"),
        ('"Hi," I said\ta\n', ['"Hi," I said{a$}'], "kept as text"),
        ('"say ""hi"""\t"a\nb"\n', ['say "hi"{a\nb$}'], "lines 2 to 3 are one row"),
        ("a\tb\nprompt\tcompletion\nc\td\n", ["a{b$}", "c{d$}"], "repeats the header"),
    ],
)
def test_tab_separated_rows_are_never_merged_without_a_note(read, tmp_path, caplog, rows, shown, note):
    (tmp_path / "a.tsv").write_text("prompt\tcompletion\n" + rows)
    assert read(tmp_path / "a.tsv").shown == shown
    assert note in caplog.text


def test_a_comma_inside_a_quoted_header_does_not_strip_the_cells(read, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion,"notes, if any"\na, b,\n')
    assert read(tmp_path / "a.csv").shown == ["a{ b$}"]


def test_lines_above_a_header_and_rows_in_a_text_file_are_named(read, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nx,y\nprompt,completion\na,b\n")
    assert "Line 3 of a.csv is the header" in read(tmp_path / "a.csv").summary()
    (tmp_path / "a.csv").write_text("text, id\n a,1\nb\n")
    summary = read(tmp_path / "a.csv").summary()
    assert "spaces after a separator" in summary and "Line 3 of a.csv has fewer cells" in summary
    (tmp_path / "a.jsonl.txt").write_text(json.dumps(HI))
    assert "looks like JSON" in read(tmp_path / "a.jsonl.txt").summary()


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["plain words", "\u0434\u043e\u043c \u0438 \u043b\u0435\u0434"])
def test_utf16_without_a_mark_is_refused_until_named(read, tmp_path, text, codec):
    (tmp_path / "a.txt").write_bytes(text.encode(codec))
    with pytest.raises(ShardwiseError, match="--encoding"):
        read(tmp_path / "a.txt")
    assert read(tmp_path / "a.txt", encoding=codec).shown == ["{" + text + "}"]


def test_typed_special_tokens_stay_text_when_the_template_drops_reasoning():
    tokenizer = with_template(
        "{% for m in messages %}{{ (m.content.split('</t>')[-1] if m.role == 'assistant' else m.content) + eos_token }}"
        "{% endfor %}"
    )
    tokenizer.add_tokens(["</t>"], special_tokens=True)
    typed = "<|endoftext|>"
    ids = encode_prompt(tokenizer, chat(f"u:{typed}", f"a:hm</t>b{typed}", f"u:{typed}", "a:c", "u:</t>")["messages"])
    special = [tokenizer.decode(token) for token in ids if token in tokenizer.added_tokens_decoder]
    assert special == [typed] * 5
    assert tokenizer.decode(ids) == f"{typed * 2}b{typed * 4}c{typed}</t>{typed}"
