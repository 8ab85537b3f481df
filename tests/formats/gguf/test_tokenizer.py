"""The tokenizer of a GGUF file, against the one that it was made from."""

import io
import json

import pytest
import sentencepiece
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.gguf.tokenizer import Kind, Vocabulary, tokenizer_from
from tests.support import gguf_files, models

TEXTS = [
    "The keeper's lamp wasn't lit; WE'LL see.",
    "  two spaces before,   three within and one after ",
    "In 1987 there were 1234567 ships, or 3.14159.",
    "lines\n\n\tand tabs\r\n  \nend/\n",
    "camelCaseWords and HTTPServer",
    "naïve café, 灯台 and 🌊, हिन्दी",
    "\n",
]


def built(metadata=(), **keys):
    return tokenizer_from("model.gguf", dict(metadata) | {f"tokenizer.ggml.{key}": each for key, each in keys.items()})


def assert_same_tokenizer(found, expected, texts=TEXTS):
    for text in texts:
        ids = expected.encode(text)
        assert found.encode(text) == ids, text
        assert found.decode(ids) == expected.decode(ids, clean_up_tokenization_spaces=False), text


def byte_level_keys(tokenizer, pre):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = {at: 3 if token.special else 4 for at, token in tokenizer.added_tokens_decoder.items()}
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    kinds = [added.get(at, 1) for at in range(len(tokens))]
    return {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": kinds, "merges": merges}


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("EleutherAI/pythia-160m", "olmo")]
)
def test_a_byte_level_vocabulary_gives_the_published_ids(name, pre):
    original = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    assert_same_tokenizer(built(**byte_level_keys(original, pre)), original, [*TEXTS, "cafe\u0301<|endoftext|> a"])


def trained(**options):
    """A SentencePiece model, and the metadata that the converter would write for it."""
    lines, stream = [" ".join(text.split()) for text in TEXTS[:5]], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 3), model_writer=stream, hard_vocab_limit=False, minloglevel=2, **options
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    ids = range(model.vocab_size())
    tests = {Kind.UNKNOWN: model.is_unknown, Kind.CONTROL: model.is_control, Kind.BYTE: model.is_byte}
    kinds = [int(next((kind for kind, test in tests.items() if test(at)), Kind.NORMAL)) for at in ids]
    keys = {"tokens": [*map(model.id_to_piece, ids)], "scores": [*map(model.get_score, ids)], "token_type": kinds}
    return model, keys | {"bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize("prefixed", [True, False])
def test_scores_give_the_merges_of_sentencepiece(prefixed, tmp_path):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": prefixed}
    original, keys = trained(model_type="bpe", vocab_size=400, byte_fallback=True, **plain)
    built(model="llama", add_space_prefix=prefixed, **keys).save_pretrained(tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert saved.encode(text) == original.encode(text, add_bos=True)
        assert saved.decode(original.encode(text)) == text


def test_a_unigram_vocabulary_splits_as_sentencepiece_does():
    original, keys = trained(model_type="unigram", vocab_size=90, normalization_rule_name="identity")
    found = built(model="t5", add_space_prefix=True, remove_extra_whitespaces=True, **keys)
    for text in TEXTS[:3]:
        assert found.encode(text) == original.encode(text, add_eos=True)


def test_gemma_4_has_listed_merges_and_falls_back_to_bytes():
    tokens = ["<bos>", "<0x21>", "a", "b", "▁", "▁a", "ab"]
    keys = {"tokens": tokens, "token_type": [3, 6, 1, 1, 1, 1, 1], "merges": ["▁ a", "a b"], "bos_token_id": 0}
    found = built(model="gemma4", add_bos_token=False, **keys)  # as published; llama.cpp adds BOS all the same
    assert found.tokenize("ab ab!", add_special_tokens=True) == ["<bos>", "ab", "▁a", "b", "<0x21>"]
    assert found.decode(found.encode("ab ab!"), skip_special_tokens=True) == "ab ab!"


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ({}, [], []),
        ({"pre": "llama-bpe"}, [0], []),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, [], [1]),
    ],
)
def test_the_file_says_what_begins_and_ends_a_text(keys, before, after):
    found = built(gguf_files.byte_vocabulary(), bos_token_id=0, **keys)
    assert found.encode("Hi") == [*before, *models.byte_tokenizer().encode("Hi"), *after]
    assert len(found) == 258  # without the converter's padding


def test_llama_cpp_s_corrections_of_a_file_apply():
    keys = {"tokens": ["<unk>", "<s>", "</s>", "<end_of_turn>", "a"], "token_type": [2, 3, 3, 1, 1]}
    keys |= {"model": "llama", "scores": [0.0] * 5, "add_space_prefix": False, "eos_token_id": 99}
    tokenizer = built({"general.name": "Phi-3-mini"}, **keys)
    assert (tokenizer.encode("<end_of_turn> a"), tokenizer.eos_token_id) == ([1, 3, 4], 2)
    assert Vocabulary("model.gguf", {f"tokenizer.ggml.{key}": each for key, each in keys.items()}).end_ids() == [2, 3]


def test_the_tokens_that_a_file_suppresses_are_never_generated(tmp_path):
    _, metadata, tensors = gguf_files.contents("llama")
    metadata["tokenizer.ggml.suppress_tokens"] = [*(each for each in range(models.VOCABULARY) if each != 70), 9999]
    model = shardwise.load(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    assert list(model.generate("Hi", max_new_tokens=2)[0][0].token_ids) == [70, 70]


def test_every_chat_template_is_kept():
    templates = {"tokenizer.chat_template": "{{ messages[0].content }}!", "tokenizer.chat_template.rag": "other"}
    found = built(gguf_files.byte_vocabulary() | templates | {"tokenizer.chat_templates": ["rag"]})
    chat = [{"role": "user", "content": "Hi"}]
    assert found.apply_chat_template(chat, tokenize=False) == "Hi!"
    assert found.apply_chat_template(chat, tokenize=False, chat_template="rag") == "other"


@pytest.mark.parametrize(
    ("tokens", "ends"), [(["<|end|>", "<|im_end|>", "a"], [2, 0, 1]), (["<|end|>", "<|return|>", "a"], [2, 1])]
)
def test_the_tokens_that_end_a_turn_end_a_reply(tokens, ends):
    keys = {"tokens": tokens, "token_type": [3, 3, 3], "eos_token_id": 2}
    assert Vocabulary("model.gguf", {f"tokenizer.ggml.{key}": each for key, each in keys.items()}).end_ids() == ends


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("model", "rwkv", "kind 'rwkv'"), ("pre", "novel", "'novel'"), ("merges", ["no such"], "no usable tokenizer")],
)
def test_an_unknown_tokenizer_is_refused_and_can_be_replaced(key, value, message, tmp_path):
    _, metadata, tensors = gguf_files.contents("llama", num_hidden_layers=1)
    path = gguf_files.write(tmp_path / "model.gguf", metadata | {f"tokenizer.ggml.{key}": value}, tensors)
    with pytest.raises(ShardwiseError, match=f"(?s){message}.*--tokenizer"):
        shardwise.load(path)
    models.byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    assert len(shardwise.load(path, tokenizer=str(tmp_path / "tokenizer")).tokenizer) == 258
