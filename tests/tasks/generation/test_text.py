import pytest
import transformers

import shardwise
from shardwise.tasks.generation.text import Transcript
from tests.support import models


def llama_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    return transformers.LlamaTokenizer(
        vocab={piece: at for at, piece in enumerate(pieces)}, merges=[("▁", "a"), ("▁", "b")]
    )


def pieces_of(tokenizer, prompt, tokens, stop=()):
    transcript = Transcript(tokenizer, prompt, stop)
    pieces = []
    for token in tokens:
        transcript.add(token)
        pieces.append(transcript.take())
    return [piece for piece in (*pieces, transcript.take(final=True)) if piece]


@pytest.mark.parametrize("tokenizer", [llama_tokenizer(), models.byte_tokenizer()])
def test_the_first_space_is_kept_and_characters_come_whole(tokenizer):
    prompt, whole = tokenizer.encode("a"), tokenizer.encode("a b é日本🙂 a")
    pieces = pieces_of(tokenizer, prompt, whole[len(prompt) :])
    assert "".join(pieces) == " b é日本🙂 a"
    assert {"é", "日", "🙂"} <= set(pieces)


def test_a_spare_id_never_breaks_decoding():
    tokenizer = models.byte_tokenizer()
    assert "".join(pieces_of(tokenizer, [], [*tokenizer.encode("a"), 269, *tokenizer.encode("b")])) == "ab"


def test_what_may_become_a_stop_string_is_held_back():
    tokenizer = models.byte_tokenizer()
    assert pieces_of(tokenizer, [], tokenizer.encode("aENbEND"), ["END"]) == ["a", "ENb"]


@pytest.mark.parametrize(
    "options", [{"do_sample": True, "seed": 2, "top_k": 0}, {"num_beams": 2, "no_repeat_ngram_size": 1}]
)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_streamed_pieces_add_up_to_the_text(checkpoint, family, options):
    lm, options = shardwise.load(checkpoint(family)), {"max_new_tokens": 40, **options}
    assert "".join(lm.stream("Hi", **options)) == lm.generate("Hi", **options)[0][0].text != ""


def test_streams_can_be_interleaved(checkpoint):
    lm, options = shardwise.load(checkpoint("gpt2")), {"do_sample": True, "seed": 2, "max_new_tokens": 30}
    paused = lm.stream("Hi", **options)
    first = next(paused)
    expected = lm.generate("Hi", **options)[0][0].text
    assert first + "".join(paused) == expected


@pytest.mark.hub
@pytest.mark.parametrize("beams", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_stop_strings_end_where_transformers_ends(beams):
    name = "distilbert/distilgpt2"
    lm, options = (
        shardwise.load(name, device="cpu"),
        {"num_beams": beams, "max_new_tokens": 30, "early_stopping": True},
    )
    found = lm.generate("The man walked into", stop=["nd h", "."], **options)[0][0]
    ids = lm.tokenizer("The man walked into", return_tensors="pt")
    expected = models.reference(name).generate(**ids, stop_strings=["nd h", "."], tokenizer=lm.tokenizer, **options)
    assert found.token_ids == expected[0, 4:].tolist()
    assert found.finish_reason == "stop"
    assert lm.tokenizer.decode(found.token_ids).removeprefix(found.text).startswith(("nd h", "."))


def test_a_prompt_that_ends_in_byte_tokens_does_not_spoil_the_text():
    tokenizer = llama_tokenizer()
    prompt, whole = tokenizer.encode("a日本"), tokenizer.encode("a日本語a")
    assert "".join(pieces_of(tokenizer, prompt, whole[len(prompt) :])) == "語a"
