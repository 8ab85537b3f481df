"""Rows that come from tables, from OpenAI and from multimodal data sets."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from shardwise import ShardwiseError
from shardwise.data.chat.template import Template
from shardwise.data.dataset import read_datasets
from shardwise.data.example_builder import ExampleBuilder, Limits
from shardwise.data.tokens import MOST_TOKENS
from shardwise.data.vocabulary import Vocabulary
from shardwise.options.data import ReadingOptions
from tests.data.test_examples import chat, with_template
from tests.support import models

WITH_TOOLS = (
    "{{ tools | tojson }}{% for each in messages %}<{{ each.role }}>{{ each.content }}"
    "{% for call in each.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)


def examples(rows, wanted="replies", length=400, encoder_decoder=False, template=WITH_TOOLS):
    vocabulary = Vocabulary(with_template(template), ReadingOptions())
    builder = ExampleBuilder(vocabulary, Limits(length, encoder_decoder, models.VOCABULARY, wanted), "utf-8")
    return list(read_datasets([rows], ReadingOptions(), builder)[0].examples)


def calling(name, **arguments):
    tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "Do it"}, reply], "tools": [tool]}


@pytest.mark.parametrize("holder", ["parquet", "datasets", "pandas"])
def test_arrows_padding_is_not_learned(tmp_path, holder):
    rows = [calling("moor", quay="east"), calling("hail", words={"to": "all"}), calling("wait")]
    source = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(rows), source)
    if holder == "datasets":
        source = pytest.importorskip("datasets").Dataset(parquet.read_table(source))
    elif holder == "pandas":
        source = pytest.importorskip("pandas").read_parquet(source)
    assert examples(source) == examples(rows)


def test_a_null_that_json_spells_out_is_learned(tmp_path):
    row = calling("moor", quay=None)
    parquet.write_table(pyarrow.table({key: [json.dumps(value)] for key, value in row.items()}), tmp_path / "a.parquet")
    assert examples(tmp_path / "a.parquet") == examples([row])
    assert '{"quay": null}' in models.byte_tokenizer().decode(examples([row])[0].input_ids)


def asking(message):
    return {"messages": [{"role": "user", **message}, {"role": "assistant", "content": "A boat"}]}


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        (chat("u:What?", "a:A boat") | {"images": ["a.jpg"]}, "replies"),
        ({"prompt": "What?", "chosen": "a", "rejected": "b", "Audio": {"path": "a.wav"}}, "pairs"),
        ({"prompt": "What?", "video": "a.mp4"}, "prompts"),
        ({"prompt": "What?", "image_path": "a.jpg"}, "prompts"),
        ({"prompt": "What?", "photo": {"bytes": b"JFIF", "path": None}}, "prompts"),
        (asking({"content": "What?", "images": ["a.jpg"]}), "replies"),
        (asking({"content": [{"type": "image", "text": ""}]}), "replies"),
        (asking({"content": [{"text": "What?", "image": "a.jpg"}]}), "replies"),
    ],
)
def test_a_row_with_media_is_bad(row, wanted):
    with pytest.raises(ShardwiseError, match=r"row 1: .*only text is read"):
        examples([row], wanted)


def test_empty_media_and_a_column_that_is_picked_as_text_are_good(read):
    assert read([{"text": "a", "images": []}, {"text": "b", "images": "[]", "video": False}]).shown == ["{a$}", "{b$}"]
    assert read([{"caption": "a", "image": "a.jpg"}], dataset_text_field="caption").shown == ["{a$}"]


def test_openais_preference_rows_are_pairs():
    asked, tools = chat("s:Be brief", "u:Hi")["messages"], calling("wait")["tools"]
    better, worse = chat("a:Ho")["messages"], chat("a:No")["messages"]
    row = {"input": {"messages": asked, "tools": tools}, "preferred_output": better, "non_preferred_output": worse}
    wanted = examples([{"prompt": asked, "chosen": better, "rejected": worse, "tools": tools}], "pairs")
    assert examples([row], "pairs") == examples([{key: json.dumps(row[key]) for key in row}], "pairs") == wanted
    with pytest.raises(ShardwiseError, match="needs --objective dpo"):
        examples([row])


def test_a_mask_of_tokenized_data_is_applied(read):
    assert read([{"input_ids": [66, 67, 68], "completion_mask": [0, 0, 1]}]).shown == ["ab{c}"]
    with pytest.raises(ShardwiseError, match="assistant_masks is not a 0 or 1"):
        read([{"input_ids": [66, 67], "assistant_masks": [1]}])


def numbered_chat(count):
    return chat("s:Count", *(f"{'ua'[at % 2]}:{at}" for at in range(count)))


def test_an_encoder_gets_the_end_of_a_long_chat_as_if_all_were_rendered():
    tokenizer, row = with_template(WITH_TOOLS), numbered_chat(80)
    wanted = [
        tokenizer.apply_chat_template(row["messages"][:at], add_generation_prompt=True)["input_ids"][-40:]
        for at in range(2, 81, 2)
    ]
    assert [each.input_ids for each in examples([row], length=40, encoder_decoder=True)] == wanted


@pytest.mark.parametrize("length", [8, MOST_TOKENS])
def test_each_reply_to_an_encoder_renders_a_bounded_part_of_the_chat(monkeypatch, length):
    real, sizes = Template.apply, []
    monkeypatch.setattr("shardwise.data.example_builder._HISTORY", 8)
    monkeypatch.setattr(
        Template, "apply", lambda *given, **how: sizes.append(len(given[1].messages)) or real(*given, **how)
    )
    assert len(examples([numbered_chat(60)], length=length, encoder_decoder=True)) == 30
    assert max(sizes) < 14
