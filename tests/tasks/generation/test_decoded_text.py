"""From new ids back to text, against the `decode` of each kind of tokenizer."""

import io
import json
import random
import string

import pytest
import sentencepiece
import transformers

from shardwise.formats.gguf.tokenizer import tokenizer_from
from shardwise.tasks.generation.text import Transcript, tidies_spaces
from tests.support import models

WORDS = ["the", "harbour", "keeper", "isn't", "lit", "it's", "灯台", "é", "🌊", "\n", "\n\n", " ", ".", ",", "'", "42"]
LINES = [" ".join(random.Random(seed).sample(WORDS[:7] + WORDS[12:], 8)) for seed in range(20)]


def trained(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(stream := io.BytesIO()),
        **{"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, "vocab_size": 50} | options,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    return stream.getvalue(), [(model.id_to_piece(at), model.get_score(at)) for at in range(len(model))]


def numbered(pieces):
    return {piece: at for at, piece in enumerate(dict.fromkeys(pieces))}


def byte_level(_):
    """Its merges join a whole character to the beginning of the next."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ċ", "ç"), ("Ġ", "ç"), ("Ġ", "ð"), ("Ċ", "Ċ")]
    pieces = [*models.byte_tokenizer().convert_ids_to_tokens(range(1, 258)), *map("".join, merges)]
    return transformers.GPT2Tokenizer(vocab=numbered(pieces), merges=merges)


def byte_fallback(_):
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase]
    return transformers.LlamaTokenizer(vocab=numbered([*pieces, *map("".join, merges)]), merges=merges)


def gguf(_):
    pieces, scores = zip(*trained(model_type="bpe", byte_fallback=True, vocab_size=300)[1], strict=True)
    keys = {"model": "llama", "tokens": list(pieces), "scores": list(scores), "bos_token_id": 1, "eos_token_id": 2}
    keys |= {"unknown_token_id": 0, "token_type": [2, 3, 3] + [6] * 256 + [1] * (len(pieces) - 259)}
    return tokenizer_from("model.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def unigram(_, **options):
    return transformers.T5Tokenizer(vocab=trained(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)[1], extra_ids=0, **options)


def word_piece(_, **options):
    letters = [*string.ascii_lowercase, *"灯台.,'42"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "it", *letters, *(f"##{each}" for each in letters)]
    return transformers.BertTokenizer(vocab=numbered(pieces), **options)


def marian(folder):
    model, pieces = trained()
    (folder / "pieces").write_bytes(model)
    (folder / "vocab").write_text(json.dumps(numbered(["<pad>", *(piece for piece, _ in pieces)])))
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("pieces", "pieces", "vocab")))


def ctrl(folder):
    letters = [*string.ascii_lowercase, *".,'42"]
    (folder / "vocab").write_text(json.dumps(numbered(["<unk>", *letters, *(f"{each}@@" for each in letters)])))
    (folder / "merges").write_text("#version: 0.2\n")
    return transformers.CTRLTokenizer(str(folder / "vocab"), str(folder / "merges"))


KINDS = {each.__name__: each for each in (byte_level, byte_fallback, gguf, unigram, word_piece, marian, ctrl)} | {
    "byt5": lambda _: transformers.ByT5Tokenizer(extra_ids=0),
    "tidy_unigram": lambda _: unigram(_, clean_up_tokenization_spaces=True),
    "tidy_word_piece": lambda _: word_piece(_, clean_up_tokenization_spaces=True),
}


def streamed(transcript, tokens):
    pieces = []
    for token in tokens:
        transcript.add(token)
        pieces.append(transcript.take())
    return "".join(pieces) + transcript.take(final=True)


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("cases", [40, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_text_and_stop_strings_are_those_of_the_tokenizers_own_decode(kind, cases, tmp_path):
    tokenizer, chance = KINDS[kind](tmp_path), random.Random(0)
    tidy = tidies_spaces(tokenizer)

    def ids(most):
        text = "".join(word + chance.choice(["", " "]) for word in chance.choices(WORDS, k=chance.randint(0, most)))
        found = tokenizer.encode(text, add_special_tokens=False)
        if chance.random() < 0.3:
            found.insert(chance.randint(0, len(found)), chance.choice(tokenizer.all_special_ids))
        return found

    def decode(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=True)

    for _ in range(cases):
        prompt, new = ids(4), ids(10)
        before, whole = decode(prompt), decode(prompt + new)
        if not whole.startswith(before):  # the tokenizer changes its mind about the prompt
            continue
        expected = whole.removeprefix(before)
        assert streamed(Transcript(tokenizer, prompt, (), tidy), new) == expected, (before, new)
        assert Transcript(tokenizer, prompt, (), tidy).finish(new) == expected, (before, new)

        stop = [whole[(at := chance.randint(0, len(whole))) : at + chance.randint(1, 4)] or "\n" for _ in range(2)]
        texts = [decode(prompt + new[:count]) for count in range(1, len(new) + 1)]
        if not all(text.rstrip("\ufffd").startswith(before) or "\ufffd" in text for text in texts):
            continue
        texts = [text.rstrip("\ufffd")[len(before) :] for text in texts]
        last = next((at for at, text in enumerate(texts) if any(each in text for each in stop)), None)
        judge = Transcript(tokenizer, prompt, stop, tidy)
        assert next((at for at in range(len(new)) if judge.reaches_stop(new[: at + 1])), None) == last, (whole, stop)
        if last is not None:
            new, expected = new[: last + 1], texts[last][: min(texts[last].find(s) for s in stop if s in texts[last])]
        assert streamed(Transcript(tokenizer, prompt, stop, tidy), new) == expected, (whole, stop)
        assert Transcript(tokenizer, prompt, stop, tidy).finish(new) == expected, (whole, stop)


def in_bytes(text):
    return [3 + byte for byte in text]


@pytest.mark.parametrize("make", [byte_fallback, KINDS["byt5"]])
def test_broken_characters_hide_no_stop_string_and_bring_back_none_of_the_prompt(make):
    tokenizer, light = make(None), "灯".encode()
    prompt = in_bytes(b"a\n" + light[:1])
    assert not Transcript(tokenizer, prompt, ["\n"]).reaches_stop(in_bytes(light[1:] + light[:2]))
    assert Transcript(tokenizer, prompt, ["\n"]).reaches_stop(in_bytes(light[1:] + b"\x80\n"))
    assert Transcript(tokenizer, prompt, []).finish(in_bytes(light[1:] + light[:1])).rstrip("\ufffd") == "灯"


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("kind", ["byte_fallback", "byt5", "marian"])
def test_spare_ids_have_no_text(kind, tmp_path):
    tokenizer = KINDS[kind](tmp_path)
    new = tokenizer.encode("the keeper", add_special_tokens=False)
    new.insert(1, len(tokenizer) + 5)
    assert Transcript(tokenizer, [], []).finish(new) == streamed(Transcript(tokenizer, [], []), new) == "the keeper"


def test_a_special_token_stops_only_a_string_that_names_it():
    tokenizer = byte_fallback(None)
    new = [*in_bytes(b"a"), tokenizer.bos_token_id, *in_bytes(b"bc")]
    for stop, stops, text in [("s", False, "abc"), ("ab", True, ""), ("<s>b", True, "a"), ("<s>c", False, "abc")]:
        assert Transcript(tokenizer, [], [stop]).reaches_stop(new) == stops
        assert streamed(Transcript(tokenizer, [], [stop]), new) == text
