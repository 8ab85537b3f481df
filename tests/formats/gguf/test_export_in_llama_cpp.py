"""llama.cpp runs our exports, and gives our token ids and log-probabilities. `make check-gguf` installs it."""

import functools
import unicodedata

import pytest
import torch
import transformers
from transformers.convert_slow_tokenizer import generate_merges

import shardwise
from shardwise.cli.main import run
from shardwise.formats.gguf.header import read_header
from shardwise.formats.gguf.tokenizer import tokenizer_from
from tests.formats.gguf.test_export import CASES, EXPERTS, tuned
from tests.formats.gguf.test_tokenizer import TEXTS
from tests.model.export.test_llama_cpp import CHATS, QUESTION, SMOL
from tests.support import gguf_files, llama_cpp, models

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.steps_only, llama_cpp.needed]

AWKWARD = [*TEXTS, "x\u00a0y\u200d \ufb01 👩\u200d🚀 Ünï ß", "def f():\n        return {'a': 1e-5}\n", "!!!???... ---"]
IDS = torch.randint(2, 258, (40,), generator=torch.Generator().manual_seed(0)).tolist()
PUBLISHED = {"smollm": SMOL, "gpt2": "openai-community/gpt2", "pythia": "EleutherAI/pythia-70m"}
PUBLISHED |= {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
# Each architecture with a vocabulary of its own family.
VOCABULARIES = [
    *(("llama", "smollm"), ("llama3", "llama-bpe"), ("mistral", "llama-spm"), ("mixtral", "llama-spm")),
    *((name, "qwen2") for name in ("qwen2", "qwen2moe", "qwen3", "qwen3moe")),
    *((name, "gemma-4") for name in ("gemma", "gemma2", "gemma3")),
    *(("granite", "granite"), ("granitemoe", "granite"), ("smollm3", "llama-bpe")),
    *(("gpt2", "gpt2"), ("gptneox", "pythia")),
]


def export(model, path, *flags):
    assert run(["export", str(model), str(path), *flags]) == 0
    return path


def build(name, **changes):
    if name == "mistral":
        return models.build("mistral-window", sliding_window=None, **changes)
    return gguf_files.build(name, **changes)


@functools.lru_cache(1)
def real_tokenizer(name):
    """Those that are not on the hub for all come with llama.cpp, and are given to transformers' own classes."""
    if name in PUBLISHED:
        return transformers.AutoTokenizer.from_pretrained(PUBLISHED[name])
    with llama_cpp.vocabulary(name).open("rb") as stream:
        metadata = read_header(stream, name).metadata
    tokens = metadata["tokenizer.ggml.tokens"]
    ids = {token: at for at, token in enumerate(tokens) if not token.startswith("[PAD")}
    if name == "llama-bpe":
        return tokenizer_from(name, metadata)
    if name == "llama-spm":
        merges = generate_merges(ids, list(zip(tokens, metadata["tokenizer.ggml.scores"], strict=True)))
        return transformers.LlamaTokenizer(vocab=ids, merges=merges, add_bos_token=True)
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    if name == "qwen2":
        return transformers.Qwen2Tokenizer(vocab=ids, merges=merges, extra_special_tokens=["<|im_start|>"])
    tokenizer = transformers.GemmaTokenizer(vocab=ids, merges=merges, add_bos_token=True)
    added = ["\n", "\n\n", "▁▁", "▁▁▁", "<table>"]  # as Gemma's published files list them
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in added])
    return tokenizer


@pytest.mark.parametrize(("name", "vocabulary"), sorted(VOCABULARIES, key=lambda case: case[1]))
def test_it_gives_our_token_ids(name, vocabulary, tmp_path):
    tokenizer = real_tokenizer(vocabulary)
    tokens = {"vocab_size": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id}
    build(name, **tokens).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = [unicodedata.normalize("NFC", text) for text in AWKWARD]  # llama.cpp composes no characters
    if vocabulary == "llama-spm":  # llama.cpp puts a space after each special token, and before a text's first space
        texts = [text.lstrip(" ") for text in texts]
    else:
        texts.append(f"a{tokenizer.eos_token} b<table>  {tokenizer.eos_token}\n")
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path)
    with llama_cpp.serving(export(tmp_path, tmp_path / "model.gguf")) as post:
        for text in texts:
            assert post("/tokenize", content=text, add_special=True)["tokens"] == ours.encode(text), text
            ids = ours.encode(text, add_special_tokens=False)
            assert post("/detokenize", tokens=ids)["content"] in (text, " " + text)
    for path in tmp_path.iterdir():
        path.unlink()


def differences(post, model, ids, lengths, count=8):
    """Gives how far llama.cpp's log-probabilities of its likeliest next tokens are from ours, after each length."""
    pairs, theirs = [], []
    for length in lengths:
        # The server withholds half a character, so a whole one is forced. The probabilities are from before that.
        settings = {"n_predict": 1, "n_probs": count, "cache_prompt": False, "logit_bias": [[70, 1000]]}
        [step] = post("/completion", prompt=ids[:length], **settings)["completion_probabilities"]
        pairs += [(ids[:length], [each["id"]]) for each in step["top_logprobs"]]
        theirs += [each["logprob"] for each in step["top_logprobs"]]
    assert len(theirs) == count * len(lengths)
    return (torch.tensor([each.logprob for each in model.score(pairs)]) - torch.tensor(theirs)).abs()


def saved(name, folder):
    """llama.cpp needs at least one merge."""
    models.save(build(name), folder)
    ids = models.byte_tokenizer().get_vocab() | {"ab": 258}
    transformers.GPT2Tokenizer(vocab=ids, merges=[("a", "b")]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", [*CASES, "mistral"])
def test_it_gives_our_log_probabilities_with_and_without_an_adapter(name, tmp_path, record_property):
    base = saved(name, tmp_path / "base")
    file = export(base, tmp_path / "base.gguf", "--gguf-type", "f32")
    trained = tuned(base, tmp_path / "run", merge=False, **EXPERTS if "moe" in name or name == "mixtral" else {})
    adapter = export(trained, tmp_path / "adapter.gguf", "--no-merge")
    plain, adapted, lengths = shardwise.load(base), shardwise.load(trained), (1, 4, 11, 40)
    with llama_cpp.serving(file) as post:
        without, missed = (differences(post, each, IDS, lengths).max() for each in (plain, adapted))
    with llama_cpp.serving(file, "--lora", adapter) as post:
        found = differences(post, adapted, IDS, lengths).max()
    record_property("differences", f"{without:.5f} {found:.5f} {missed:.3f}")
    # Its GELU is a table of float16 numbers.
    tolerance = 0.02 if name.startswith(("gpt", "gemma")) else 0.001
    assert without < tolerance and found < tolerance
    assert missed > 5 * tolerance, "training changed so little that the base would pass"


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_0"])
def test_it_reads_each_type(kind, tmp_path):
    """It rounds the inputs of each product to the matrix's own precision, or to 8 bits."""
    file = export(saved("qwen3", tmp_path / "base"), tmp_path / "model.gguf", "--gguf-type", kind)
    with llama_cpp.serving(file) as post:
        assert differences(post, shardwise.load(file), IDS, (4, 40)).mean() < (0.003 if kind == "f16" else 0.03)


def test_smollm2_in_q4_k_m_with_the_adapter_that_was_trained_on_it(tmp_path, record_property):
    half, base = export(SMOL, tmp_path / "half.gguf"), tmp_path / "base.gguf"
    llama_cpp.quantise(half, base, "Q4_K_M")
    half.unlink()
    options = {"lora_rank": 8, "learning_rate": 2e-3, "max_steps": 10, "lr_scheduler_type": "constant"}
    shardwise.train(model=base, data=CHATS, output_dir=tmp_path / "run", **options)
    adapter = export(tmp_path / "run", tmp_path / "adapter.gguf", "--no-merge")
    plain, adapted = shardwise.load(base), shardwise.load(tmp_path / "run")
    prompt = adapted.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    reply = adapted.generate([QUESTION], max_new_tokens=16)[0][0]
    ids = [*prompt, *reply.token_ids]
    lengths = range(len(prompt), len(ids))
    with llama_cpp.serving(base) as post:
        own, missed = (differences(post, each, ids, lengths).mean() for each in (plain, adapted))
    with llama_cpp.serving(base, "--lora", adapter) as post:
        found = differences(post, adapted, ids, lengths).mean()
        [choice] = post("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=16)["choices"]
    record_property("differences", f"{own:.4f} {found:.4f} {missed:.3f}")
    assert (choice["message"]["content"], choice["finish_reason"]) == (reply.text, "stop") and "Quillmere" in reply.text
    # llama.cpp rounds the inputs of its products to 8 bits, which is what `own` measures without an adapter.
    assert found < 2 * own < missed / 5
