"""Tiny models through llama.cpp's own converter, which shows that we undo what it really does.

Set LLAMA_CPP_SOURCE to a checkout of llama.cpp. These models have no tokenizer that it knows, so they get none.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.api.verification.reference import reference_model
from tests.formats.gguf.test_architectures import assert_same_logits, spec_of
from tests.support import gguf_files, models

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
PUBLISHED = {"gpt2": {"n_ctx": 96}, "gptneox": {"rotary_pct": 0.25}}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    top, built = tmp_path_factory.mktemp("converted"), {}
    for name in gguf_files.ARCHITECTURES:
        built[name] = gguf_files.build(name, vocab_size=260)
        config = models.save(built[name], top / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | PUBLISHED.get(name, {})))
    folders = [top / name for name in built]
    subprocess.run([sys.executable, "-c", CONVERT, os.environ["LLAMA_CPP_SOURCE"], *folders], check=True)
    return top, built


@pytest.mark.parametrize("name", gguf_files.ARCHITECTURES)
def test_the_model_is_the_one_that_llama_cpp_converted(converted, name, caplog):
    top, built = converted
    assert not (error := Path(top, name, "error")).exists(), error.read_text()
    assert_same_logits(reference_model(spec_of(top / name / "model.gguf"), whole=True), built[name])
    assert "has no effect" not in caplog.text
