"""Published models, converted and quantised by llama.cpp's own tools.

Set LLAMA_CPP_SOURCE to a checkout of llama.cpp, and LLAMA_CPP_BIN to the folder of its programs.
"""

import io
import json
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import shardwise
from shardwise.formats.gguf.tokenizer import SPLITTINGS
from tests.formats.gguf.test_tokenizer import TEXTS, assert_same_tokenizer, built, byte_level_keys
from tests.support import gguf_files, oracle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not {"LLAMA_CPP_SOURCE", "LLAMA_CPP_BIN"} <= {*os.environ}, reason="needs llama.cpp"),
]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
LORA = {"lora_rank": 4, "lora_alpha": 8}


def run(program, *arguments):
    is_script = program.endswith(".py")
    path = Path(os.environ["LLAMA_CPP_SOURCE" if is_script else "LLAMA_CPP_BIN"], program)
    words = [sys.executable] * is_script + [path, *arguments]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


def converted(name, files, path, *options):
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", *files):
        folder = Path(hf_hub_download(name, file)).parent
    run("convert_hf_to_gguf.py", folder, "--outfile", path, "--outtype", "f16", *options)
    return path


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Its matrices are Q4_K, Q5_0, Q6_K and Q8_0."""
    half = converted(NAME, ["model.safetensors"], tmp_path_factory.mktemp("smollm") / "half.gguf")
    run("llama-quantize", half, half.with_name("model.gguf"), "Q4_K_M", "1")
    return half.with_name("model.gguf")


@pytest.fixture
def dequantised(file):
    return transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


def test_it_chats_as_transformers_does(file, dequantised, command, monkeypatch):
    original, lm = transformers.AutoTokenizer.from_pretrained(NAME), shardwise.load(file)
    prompt = original.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    [(reply, _)] = oracle.generate(dequantised, prompt, max_new_tokens=16)
    assert lm.generate([QUESTION], max_new_tokens=16)[0][0].token_ids == reply
    oracle.assert_scores_alike(lm, dequantised, [(prompt, reply), (prompt[:3], prompt[3:])], tolerance=2e-3)

    monkeypatch.setattr(sys, "stdin", io.StringIO(QUESTION[0]["content"] + "\n"))
    status, out, _ = command("chat", file, "--max-new-tokens", 16, "--json")
    assert status == 0 and json.loads(out)["reply"] == original.decode(reply, skip_special_tokens=True)
    assert "Paris" in out


def test_it_takes_lora_as_peft_does(file, dequantised, tmp_path, command):
    assert command("export", file, tmp_path / "plain")[0] == 0
    examples = oracle.uneven_examples(False, (14, 6))
    expected = oracle.trained(oracle.with_starting_adapter(dequantised, tmp_path / "plain", **LORA), examples)
    trained = shardwise.train(model=file, data=examples, output_dir=tmp_path / "run", merge=True, **LORA, **oracle.SGD)
    oracle.assert_same_training(trained, *expected)


@pytest.mark.parametrize(
    ("name", "files"), [("ibm-granite/granite-3.1-1b-a400m-instruct", []), ("google-t5/t5-small", ["spiece.model"])]
)
def test_a_converted_vocabulary_gives_the_published_ids(name, files, tmp_path):
    import gguf

    fields = gguf.GGUFReader(converted(name, files, tmp_path / "tokens.gguf", "--vocab-only")).fields
    found = built({key: each.contents() for key, each in fields.items()})
    original = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    assert_same_tokenizer(found, original, [*TEXTS, "a <extra_id_0> b<|end_of_role|>c"])


@pytest.fixture(scope="module")
def greedy_vocabulary():
    """It is trained with no splitting, so its merges cross every boundary that a splitting fails to draw."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_each_way_of_splitting_is_that_of_llama_cpp(greedy_vocabulary, pre, tmp_path):
    keys, text = byte_level_keys(greedy_vocabulary, pre) | {"add_bos_token": False}, "".join(TEXTS) + "."
    if pre == "kimi-k2":  # the published pattern splits where the case changes, and llama.cpp does not
        text = text.lower()
    # The published patterns count combining marks as letters, and llama.cpp does not.
    if pre in ("tekken", "gpt-4o", "kimi-k2"):
        text = "".join(each for each in text if not unicodedata.category(each).startswith("M"))
    metadata = {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": each for key, each in keys.items()}
    path = gguf_files.write(tmp_path / "tokens.gguf", metadata, {})
    theirs = run("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable")
    assert built(**keys).encode(text) == json.loads(theirs)
