"""Size is bounded before work starts: what reaches the tokenizer, the parser and the planner."""

import io
import json
import sys

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.data.readers import json_rows
from shardwise.data.tokens import encode_prompt
from tests.data.test_examples import chat, with_template
from tests.support import models, patches
from tests.tasks.generation.test_text import llama_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
LONG = "ab " * 60_000
MOST = 1 << 17


@pytest.fixture
def sizes(monkeypatch):
    """The length of each text that reaches a tokenizer."""
    seen, original = [], transformers.PreTrainedTokenizerFast._encode_plus

    def spy(self, text, *arguments, **options):
        seen.extend(map(len, [text] if isinstance(text, str) else text))
        assert max(seen, default=0) <= MOST
        return original(self, text, *arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "_encode_plus", spy)
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = models.save(models.build("gpt2"), tmp_path_factory.mktemp("sizes"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.mark.parametrize("encoder_decoder", [False, True])
@pytest.mark.parametrize("row", [{"prompt": "a", "completion": LONG}, chat(f"a:{LONG}")])
def test_a_long_row_is_tokenized_only_as_far_as_it_is_used(read, sizes, row, encoder_decoder):
    found = read([row], encoder_decoder=encoder_decoder, max_length=4096)
    assert (len(found.examples[0].labels), found.tally.cut) == (4096, 1)
    assert 0 < sum(sizes) < len(LONG)


def test_an_encoder_decoder_model_gets_the_end_of_a_long_chat(read, sizes):
    found = read([chat(f"u:{LONG}end", "a:b")], with_template(TEMPLATE), encoder_decoder=True, max_length=7)
    assert (found.shown, found.tally.cut) == ([("ab end<|endoftext|>", "b<|endoftext|>")], 1)


@pytest.mark.parametrize("make", [models.byte_tokenizer, llama_tokenizer])
def test_a_chat_tokenized_in_pieces_has_the_same_ids_and_labels(read, monkeypatch, make):
    row = chat("u:" + "a b é " * 300 + make().eos_token, "a:" + "b a " * 500, "u:" + "a " * 900, "a:b")
    (whole,) = read([row], with_template(TEMPLATE, make()), max_length=9000).examples
    monkeypatch.setattr("shardwise.data.tokenizing.AT_ONCE", 1500)
    monkeypatch.setattr("shardwise.data.tokenizing._PIECE", 1500)
    assert list(read([row], with_template(TEMPLATE, make()), max_length=9000).examples) == [whole]


def test_a_text_that_cannot_be_cut_is_still_bounded(monkeypatch, sizes, caplog):
    tokenizer = models.byte_tokenizer()
    for name, value in {"AT_ONCE": 500, "_PIECE": 500, "_LONGEST_PIECE": 2000, "_cuts": lambda text: []}.items():
        monkeypatch.setattr(f"shardwise.data.tokenizing.{name}", value)
    assert tokenizer.decode(encode_prompt(tokenizer, "a" * 9000)) == "a" * 9000
    assert max(sizes) == 2000 and "tokenized in parts" in caplog.text


def test_every_long_prompt_is_refused_before_it_is_all_tokenized(folder, sizes):
    lm, messages = shardwise.load(folder), chat(f"u:{LONG}")["messages"]
    calls = [
        lambda: lm.generate(LONG),
        lambda: lm.generate([messages]),
        lambda: lm.stream(messages),
        lambda: lm.score([(LONG, "a")]),
        lambda: lm.score([([5], LONG)]),
    ]
    for call in calls:
        sizes.clear()
        with pytest.raises(ShardwiseError, match="context holds 96"):
            call()
        assert 0 < sum(sizes) < len(LONG)


def test_the_chat_command_refuses_a_long_message(command, folder, sizes, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(LONG))
    status, _, errors = command("chat", folder)
    assert status == 2 and "there is room for" in errors


def test_the_harness_tokenizes_in_pieces(folder, sizes, monkeypatch):
    pytest.importorskip("lm_eval")
    lm = shardwise.harness.ShardwiseLM(str(folder))
    monkeypatch.setattr("shardwise.data.tokenizing.AT_ONCE", 1500)
    monkeypatch.setattr("shardwise.data.tokenizing._PIECE", 1500)
    assert lm.tokenizer.decode(lm.tok_encode(LONG[:9000])) == LONG[:9000]
    assert max(sizes) < 4000


def test_a_huge_number_is_planned_or_refused(checkpoint, monkeypatch):
    lm = shardwise.load(checkpoint("t5"))
    for options in (
        {"num_beams": 10**9},
        {"num_return_sequences": 10**9, "do_sample": True},
        {"max_new_tokens": 10**12},
    ):
        with pytest.raises(ShardwiseError, match="for this job"):
            lm.generate("a", **options)
    with pytest.raises(ShardwiseError, match=r"--max-new-tokens\) is too large"):
        lm.generate("a", max_new_tokens=10**400)
    monkeypatch.setattr("shardwise.planning.activations.score_examples", patches.forbidden("it was traced"))
    with pytest.raises(ShardwiseError, match="for this job"):
        shardwise.plan(checkpoint("t5"), max_length=2**21)


@pytest.mark.parametrize(("name", "frame"), [("a.jsonl", "%s"), ("a.json", "[%s]")])
def test_a_row_with_too_many_values_never_reaches_the_parser(read, tmp_path, monkeypatch, name, frame):
    monkeypatch.setattr("shardwise.data.readers.json_values.VALUE_LIMIT", 1000)
    (tmp_path / name).write_text(frame % json.dumps({"text": '[,"' * 2000}))
    assert read(tmp_path / name).tally.used == 1
    monkeypatch.setattr("shardwise.data.readers.json_values._DECODER", None)
    (tmp_path / name).write_text(frame % json.dumps({"text": "a", "junk": [[]] * 2000}))
    with pytest.raises(ShardwiseError, match="line 1: it holds over 1,000 keys and values"):
        read(tmp_path / name)


def test_a_long_first_line_can_be_skipped_like_any_other(read, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.data.readers.json_values.VALUE_LIMIT", 1000)
    monkeypatch.setattr(json_rows, "_CHUNK", 24)  # ends at a bracket, as the first line of an indented file does
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a", "junk": [[]] * 2000}) + '\n{"text": "b"}')
    assert read(tmp_path / "a.jsonl", skip_bad_rows=True).shown == ["{b$}"]


def test_a_chat_with_too_many_messages_is_refused(read):
    with pytest.raises(ShardwiseError, match="10,001 messages"):
        read([chat(*["a:b"] * 10_001)])


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_around_the_rows_may_be_larger_than_a_row(read, tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_rows, "ROW_LIMIT", 500)
    monkeypatch.setattr(json_rows, "_CHUNK", 100)
    rows = [{"text": f"row {number}"} for number in range(100)]
    (tmp_path / "a.json").write_text(json.dumps({"version": 1, "data": rows, "by": "me"}, indent=indent))
    found = read(tmp_path / "a.json")
    assert found.shown == [f"{{row {number}$}}" for number in range(100)]
    assert "not used: 'version', 'by'" in found.summary()


def test_a_deep_open_assistant_chain_is_a_bad_row(read):
    roles = ("prompter", "assistant")
    flat = [{"message_id": at + 1, "parent_id": at, "role": roles[at % 2], "text": "a"} for at in range(1500)]
    node = None
    for message in reversed(flat):
        node = message | {"replies": [node] if node else []}
    for rows in (flat, [{"message_tree_id": "t", "prompt": node}]):
        with pytest.raises(ShardwiseError, match=r"row 1: .*nested too deeply"):
            read(rows)
