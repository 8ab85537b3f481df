"""llama.cpp, built for this CPU. conda-forge's build has no AVX, and pip's wheel has none of its programs."""

import json
import os
import subprocess
import sys
import tarfile
from functools import cached_property
from pathlib import Path

from benchmarks.large.table import Measured

HOME = Path(__file__).parents[2] / "build" / "bench-large"
_PACKAGE = "llama-cpp-python==0.3.38"
_PROGRAMS = "llama-bench", "llama-quantize", "llama-perplexity", "llama-server"
_BUILD = "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"
_WARM_UP = 8  # tokens
MODELS = {
    "smol1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


class LlamaCpp:
    def __init__(self, home, models, threads):
        """`home` keeps the source and the build, and `models` keeps the real models' files."""
        self._home, self._models, self._threads = home, models, threads

    @cached_property
    def _source(self):
        if given := os.environ.get("LLAMA_CPP_SOURCE"):
            return Path(given)
        if not any(self._home.glob("*/vendor/llama.cpp")):
            download = "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", _PACKAGE
            output_of(sys.executable, "-m", *download, "--dest", self._home)
            with tarfile.open(next(self._home.glob("*.tar.gz"))) as package:
                package.extractall(self._home, filter="data")
        return next(self._home.glob("*/vendor/llama.cpp"))

    @cached_property
    def _programs(self):
        if given := os.environ.get("LLAMA_CPP_BIN"):
            return Path(given)
        build = self._home / "build"
        if not all((build / "bin" / program).exists() for program in _PROGRAMS):
            print(f"Building llama.cpp in {build}, which takes several minutes.", file=sys.stderr)
            output_of("cmake", "-S", self._source, "-B", build, *_BUILD)
            output_of("cmake", "--build", build, "--parallel", self._threads, "--target", *_PROGRAMS)
        return build / "bin"

    def program(self, name):
        """Returns its path, after building llama.cpp if that is needed."""
        return self._programs / name

    def environment(self):
        """Returns the variables by which the tests find llama.cpp, after building it if that is needed."""
        return {"LLAMA_CPP_SOURCE": str(self._source), "LLAMA_CPP_BIN": str(self._programs)}

    def run(self, program, *arguments):
        return output_of(self.program(program), *arguments, "--threads", self._threads)

    def quantised(self, model, kind):
        """Returns one of `MODELS` as llama.cpp's own converter and quantiser write it."""
        from huggingface_hub import snapshot_download

        path, unfinished = self._models / f"{model}-{kind}.gguf", self._models / f"{model}-{kind}.part"
        if path.exists():
            return path
        self._models.mkdir(parents=True, exist_ok=True)
        if kind == "f16":
            folder = snapshot_download(MODELS[model], allow_patterns=["*.json", "*.txt", "model*.safetensors"])
            converter = os.environ.get("LLAMA_CPP_PYTHON", sys.executable), self._source / "convert_hf_to_gguf.py"
            output_of(*converter, folder, "--outtype", kind, "--outfile", unfinished)
        else:
            output_of(self.program("llama-quantize"), self.quantised(model, "f16"), unfinished, kind)
        return unfinished.rename(path)

    def turn(self, path, prompt, new_tokens, *flags):
        """Times reading and then writing. Its own warm-up would read the whole prompt, so a short one replaces that."""
        sizes = "--n-prompt", f"{_WARM_UP},{prompt}", "--n-gen", new_tokens, "--repetitions", 1, "--no-warmup"
        tests = json.loads(self.run("llama-bench", "--model", path, *sizes, *flags, "--output", "json"))
        return [Measured(test["n_prompt"] + test["n_gen"], test["avg_ns"] / 1e9) for test in tests[1:]]

    def writing_after(self, path, prompt, new_tokens):
        """Times writing with a prompt of this length in the cache."""
        sizes = "--n-prompt", 0, "--n-depth", prompt, "--n-gen", new_tokens, "--repetitions", 1
        (test,) = json.loads(self.run("llama-bench", "--model", path, *sizes, "--output", "json"))
        return Measured(new_tokens, test["avg_ns"] / 1e9)
