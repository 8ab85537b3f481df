"""Preference pairs in each of their forms."""

import copy
import json

import pytest

from shardwise.runtime.examples import Example
from tests.data.conftest import _show
from tests.support import models

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Q"), ("assistant", "yes"), ("assistant", "no"))
)
AS_CHAT = ["<|prompter|>Q$<|assistant|>{yes$}", "<|prompter|>Q$<|assistant|>{no$}"]


def reply(text, rank, **others):
    return {"role": "assistant", "text": text, "rank": rank, **others}


REPLIES = [reply("so so", 1), reply("gone", 3, deleted=True), reply("no", 2), reply("yes", 0), reply("unranked", None)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q:", "chosen": " yes", "rejected": " no"}, ["Q:{ yes$}", "Q:{ no$}"]),
        ({"input": "Q:", "chosen": " yes", "rejected": " no"}, ["Q:{ yes$}", "Q:{ no$}"]),
        ({"Chosen": "Q: yes", "Rejected": "Q: no"}, ["Q:{ yes$}", "Q:{ no$}"]),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, AS_CHAT),
        ({"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}, AS_CHAT),
        ({"chosen": json.dumps([USER, GOOD]), "rejected": json.dumps([USER, BAD])}, AS_CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            AS_CHAT,
        ),
        ({"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"}, AS_CHAT),
        ({"message_tree_id": "t", "prompt": {"role": "prompter", "text": "Q", "replies": REPLIES}}, AS_CHAT),
    ],
)
def test_each_form_gives_the_same_pair(command, checkpoint, tmp_path, row, expected):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    status, output, errors = command(
        "data", tmp_path / "pairs.jsonl", "--model", checkpoint("gpt2"), "--objective", "dpo", "--json"
    )
    assert status == 0, errors
    tokenizer = copy.deepcopy(models.byte_tokenizer())
    tokenizer.add_tokens(["<|prompter|>", "<|assistant|>"])
    assert [_show(tokenizer, Example(**side), False) for side in json.loads(output).values()] == expected


def test_data_shows_pairs_unasked_and_counts_those_that_teach_nothing(command, checkpoint, tmp_path):
    rows = [{"conversations": [USER], "chosen": "a", "rejected": other} for other in "ab"]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = command("data", tmp_path / "pairs.jsonl", "--model", checkpoint("gpt2"))[1]
    assert "rejected: <|prompter|>Q" in output and "1 dropped (chosen and rejected are the same)" in output


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"ask": "Q", "chosen": "a", "rejected": "b"}, "prompt=NAME"),
        ({"chosen": str([USER, GOOD]), "rejected": str([USER, BAD])}, "as pandas does"),
    ],
)
def test_a_pair_that_would_be_misread_is_refused(command, checkpoint, tmp_path, row, cause):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    status, _, errors = command("data", tmp_path / "pairs.jsonl", "--model", checkpoint("gpt2"))
    assert (status, cause in errors) == (2, True)
