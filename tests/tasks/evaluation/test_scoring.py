import math
import random

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.data import tokenizing, tokens
from shardwise.data.tokenizing import encode, encode_long
from tests.support import models, oracle
from tests.tasks.generation.test_text import llama_tokenizer

TEXT = "A text that is not a whole number of windows long, by a little."


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("stride", [20, 19, 7])
def test_each_target_weighs_once(checkpoint, family, stride):
    model, ids = models.reference(checkpoint(family)), oracle.encode(TEXT)
    scored, total = set(), 0.0
    for start in range(0, len(ids), stride):
        if new := [at for at in range(start + 1, min(start + 20, len(ids))) if at not in scored]:
            total += oracle.logprob(model, ids[start : new[0]], [ids[at] for at in new])
            scored.update(new)
    found = shardwise.load(checkpoint(family), device="cpu").perplexity(TEXT, max_length=20, stride=stride)
    assert found.tokens == len(scored)
    assert found.bits_per_byte == pytest.approx(-total / len(scored) * len(ids) / math.log(2) / len(TEXT))
    assert (found.loss, math.log(found.perplexity)) == pytest.approx((-total / len(scored),) * 2, abs=1e-5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a", {}, "needs two"),
        (TEXT, {"max_length": 8, "stride": 9}, "--stride"),
        (TEXT, {"max_length": 97}, "holds 96"),
    ],
)
def test_bad_windows_are_refused(checkpoint, text, options, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(checkpoint("gpt2")).perplexity(text, **options)


def test_is_greedy_and_empty_sides(checkpoint):
    lm = shardwise.load(checkpoint("gpt2"), device="cpu")
    prompt, greedy = oracle.encode("Hi"), lm.generate("Hi", max_new_tokens=3)[0][0].token_ids
    scores = lm.score([(prompt, greedy), (prompt, [*greedy[:2], greedy[2] ^ 1]), ("Hi", ""), ("", "Hi")])
    assert [score.is_greedy for score in scores[:3]] == [True, False, True]
    assert scores[2].logprob == 0
    assert scores[3].logprob == pytest.approx(
        oracle.logprob(models.reference(checkpoint("gpt2")), [models.END], "Hi"), abs=1e-4
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("context", "continuation", "target"),
    [("The sk", "y", " sky"), ("The sky is ", "blue", " blue"), ("A", " b ", " b ")],
)
def test_a_target_covers_a_continuation_that_merges_with_its_context(context, continuation, target):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    before, after = tokens.encode_pair(tokenizer, context, continuation)
    assert (tokenizer.decode(before + after), tokenizer.decode(after)) == (context + continuation, target)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-160m", "google-t5/t5-small", None])
def test_a_text_tokenized_in_pieces_gives_the_ids_of_the_whole(name, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name) if name else llama_tokenizer()
    monkeypatch.setattr(tokenizing, "_PIECE", 2000)
    words = [
        "a",
        "b",
        "the",
        " ",
        " ",
        " ",
        "   ",
        "\n",
        "\n\n",
        "'s",
        "1234",
        "日本語。",
        "é",
        "<|endoftext|>",
        "...",
        "x" * 40,
    ]
    text = "".join(random.Random(0).choices(words, k=12_000))
    pieces = list(encode_long(tokenizer, [text[:777], text[777:]]))
    assert len(pieces) > 10
    assert [token for piece in pieces for token in piece] == encode(tokenizer, text)
