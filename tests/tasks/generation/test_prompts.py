"""What the model is shown of a chat: its last turn, its system message and its template."""

import json

import pytest

import shardwise
from shardwise import ShardwiseError
from tests.tasks.generation.test_defaults import CHAT, saved, tokens

BEGUN = [*CHAT, {"role": "assistant", "content": "Well"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("chat"), max_new_tokens=6)


@pytest.fixture(scope="module")
def lm(folder):
    return shardwise.load(folder)


@pytest.mark.parametrize(
    ("more", "shown", "rest"),
    [
        ([], "u:Hi|a:", {"prompt": CHAT, "reference": "Well"}),
        (["--continue-final-message"], "u:Hi|a:Well", {"prompt": BEGUN}),
        (["--system", "Be brief"], "s:Be brief|u:Hi|a:", {"prompt": CHAT, "reference": "Well"}),
    ],
)
def test_a_files_last_reply_is_held_back_or_continued(lm, folder, command, tmp_path, more, shown, rest):
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": BEGUN}))
    line = json.loads(command("generate", folder, "--input", tmp_path / "in.jsonl", "--json", *more)[1])
    assert ([line.pop("completions")[0]["token_ids"]], line) == (tokens(lm.generate(shown)), rest)


@pytest.mark.parametrize(
    ("prompt", "how", "shown"),
    [
        (BEGUN, {}, "u:Hi|a:Well"),
        (BEGUN, {"continue_final_message": False}, "u:Hi|a:Well|a:"),
        ("Hi", {"system": "Be brief"}, "s:Be brief|u:Hi|a:"),
        ([{"role": "system", "content": "Own"}, *CHAT], {"system": "Be brief"}, "s:Own|u:Hi|a:"),
    ],
)
def test_in_python_a_last_reply_is_continued_and_a_system_message_is_added(lm, prompt, how, shown):
    ((expected,),) = lm.generate(shown)
    assert lm.generate([prompt], **how)[0][0].token_ids == expected.token_ids
    assert "".join(lm.stream(prompt, **how)) == expected.text


def test_a_template_that_is_given_serves_one_call(checkpoint, tmp_path):
    (tmp_path / "t.jinja").write_text("Q {{ messages[0].content }} A")
    lm = shardwise.load(checkpoint("llama"))
    assert tokens(lm.generate([CHAT], chat_template=tmp_path / "t.jinja", max_new_tokens=20)) == tokens(
        lm.generate("Q Hi A")
    )
    with pytest.raises(ShardwiseError, match="no chat template"):
        lm.generate([CHAT])


@pytest.mark.parametrize(
    ("prompt", "how", "cause"),
    [
        ("Hi", {"chat_template_kwargs": {"a": 1}}, "--chat-template-kwargs has no effect without --chat"),
        ("Hi", {"chat_template": "oasst"}, "--chat-template has no effect without --chat"),
        ([5, 6], {"system": "Be brief"}, "--system needs text or messages"),
    ],
)
def test_an_option_of_chats_is_refused_where_there_is_none(lm, prompt, how, cause):
    with pytest.raises(ShardwiseError, match=cause):
        lm.generate([prompt], **how)
