"""Runs llama.cpp's own converter and server, where the environment says that they are.

LLAMA_CPP_SOURCE is a folder with `convert_hf_to_gguf.py`, and LLAMA_CPP_BIN one with `llama-server`.
LLAMA_CPP_PYTHON may name an interpreter that has the versions which the converter pins.
pythia needs its transformers 4, and Granite needs transformers 5.

Run as a module, it builds llama.cpp if need be, and then runs pytest with its arguments and those variables.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

_SOURCE, _BIN = (os.environ.get(name) for name in ("LLAMA_CPP_SOURCE", "LLAMA_CPP_BIN"))
needed = pytest.mark.skipif(not (_SOURCE and _BIN), reason="needs LLAMA_CPP_SOURCE and LLAMA_CPP_BIN")


def convert(folder, file, outtype="f32"):
    python, script = os.environ.get("LLAMA_CPP_PYTHON", sys.executable), Path(_SOURCE, "convert_hf_to_gguf.py")
    arguments = [python, script, folder, "--outfile", file, "--outtype", outtype]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return file


def quantise(file, target, kind):
    subprocess.run([Path(_BIN, "llama-quantize"), file, target, kind, "1"], capture_output=True, check=True)


def vocabulary(name):
    """Gives a file of llama.cpp's own tests that has a published model's vocabulary, and no tensors."""
    return Path(_SOURCE, f"models/ggml-vocab-{name}.gguf")


@contextmanager
def serving(file, *flags):
    """Gives a function that posts to a server of this file on the loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(path, **body):
        with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    arguments = [Path(_BIN, "llama-server"), "--model", file, "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    arguments += ["--ctx-size", "256", "--threads", "1", "--parallel", "1", "--no-warmup", "--flash-attn", "off"]
    arguments += ["--cache-type-k", "f32", "--cache-type-v", "f32", *flags]  # as exact as our own arithmetic
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as server:
        try:
            log = []
            for line in server.stdout:
                log.append(line)
                if "listening on" in line:
                    break
            else:
                pytest.fail("".join(log[-30:]))
            yield post
        finally:
            server.kill()


if __name__ == "__main__":
    from benchmarks.large.peer import HOME, LlamaCpp

    found = LlamaCpp(HOME / "llama.cpp", HOME / "models", os.cpu_count()).environment()
    os.execve(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:]], os.environ | found)
