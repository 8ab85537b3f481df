"""Tiny models through llama.cpp's own converter, which shows that we undo what it really does.

Set LLAMA_CPP_SOURCE to a checkout of llama.cpp. These models have no tokenizer that it knows, so they get none.
With LLAMA_CPP_BIN, the folder of its programs, they are quantised by it too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

import shardwise
from shardwise.cli.verify import reference_model
from tests.formats.gguf.test_architectures import assert_same_logits, spec_of
from tests.support import gguf_files, models, oracle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs LLAMA_CPP_SOURCE"),
]

# The converter comes with its own version of gguf, so it runs in another process.
CONVERT = """
import json, pathlib, sys, traceback
source, *folders = map(pathlib.Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]
import conversion, gguf
for folder in folders:
    settings = json.loads((folder / "config.json").read_text())
    try:
        converter = conversion.get_model_class(settings["architectures"][0])
        converter.set_vocab, converter.no_mtp = lambda self: None, True
        converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", hparams=settings).write()
    except Exception:
        (folder / "error").write_text(traceback.format_exc())
"""
# Published configs have these keys, and transformers no longer writes them.
PUBLISHED = {
    "gpt2": {"n_ctx": 96},
    "gptneox": {"rotary_pct": 0.25},
    "minimax-m2": {"rotary_dim": 8, "scoring_func": "sigmoid"},
    "deepseek-v2": {"scoring_func": "softmax"},
    "deepseek-v3": {"scoring_func": "sigmoid"},
    "granitehybrid": {"layer_types": ["mamba", "attention"]},
    "granitehybrid-dense": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {"hybrid_override_pattern": "M*-"},
}
# transformers writes these for a Nemotron without experts too, and the converter would take it for a mixture.
UNPUBLISHED = {"nemotron_h": ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")}
QUANTISED = [
    name
    for name, (architecture, _, _) in gguf_files.ARCHITECTURES.items()
    if architecture.startswith(("deepseek", "glm", "qwen3next", "llama4", "minimax", "graniteh", "nemotron", "lfm"))
    and name != "deepseek-v2-lite"  # llama.cpp knows that kind only by its depth
]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    top, built = tmp_path_factory.mktemp("converted"), {}
    for name in gguf_files.ARCHITECTURES:
        built[name] = gguf_files.build(name, vocab_size=260)
        config = models.save(built[name], top / name) / "config.json"
        settings = json.loads(config.read_text()) | PUBLISHED.get(name, {})
        config.write_text(json.dumps({key: settings[key] for key in settings if key not in UNPUBLISHED.get(name, ())}))
    folders = [top / name for name in built]
    subprocess.run([sys.executable, "-c", CONVERT, os.environ["LLAMA_CPP_SOURCE"], *folders], check=True)
    return top, built


@pytest.mark.parametrize("name", gguf_files.ARCHITECTURES)
def test_the_model_is_the_one_that_llama_cpp_converted(converted, name, caplog):
    top, built = converted
    assert not (error := Path(top, name, "error")).exists(), error.read_text()
    assert_same_logits(reference_model(spec_of(top / name / "model.gguf"), whole=True), built[name])
    assert "has no effect" not in caplog.text


def rewritten(path, target, *, dequantise):
    """A copy that has a tokenizer."""
    reader = gguf.GGUFReader(path)
    metadata = {key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        each.name: (gguf.dequantize(each.data, each.tensor_type), "F32")
        if dequantise
        else (each.data, each.tensor_type.name)
        for each in reader.tensors
    }
    vocabulary = {key: each[:260] if type(each) is list else each for key, each in gguf_files.byte_vocabulary().items()}
    return gguf_files.write(target, metadata | vocabulary, tensors)


@pytest.mark.skipif("LLAMA_CPP_BIN" not in os.environ, reason="needs LLAMA_CPP_BIN")
@pytest.mark.parametrize("name", QUANTISED)
def test_what_llama_cpp_quantised_stays_packed_and_generates(converted, name, tmp_path):
    program, quantised = Path(os.environ["LLAMA_CPP_BIN"], "llama-quantize"), tmp_path / "quantised.gguf"
    subprocess.run([program, converted[0] / name / "model.gguf", quantised, "Q4_K_M", "1"], check=True)
    file = rewritten(quantised, tmp_path / "model.gguf", dequantise=False)
    expected = reference_model(spec_of(rewritten(quantised, tmp_path / "plain.gguf", dequantise=True)), whole=True)
    matrices = {key: each for key, each in spec_of(file).sources.items() if "proj" in key and each.shape[1:]}
    assert not [key for key, each in matrices.items() if not each.packed_bytes]

    lm = shardwise.load(file)
    oracle.assert_scores_alike(lm, expected, oracle.PAIRS, tolerance=5e-3)  # of a sum, with inputs in 16 bits
    options = {"max_new_tokens": 6}
    oracle.assert_same_completions(lm.generate(oracle.PROMPTS, **options), oracle.generations(expected, **options))
