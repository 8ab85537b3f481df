"""Experts, GGUF files beside llama.cpp, 8 bits, and the time to load."""

import ctypes
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import llama
from benchmarks.cold import kept_cold, weight_files
from benchmarks.decoding import Job, streamed, with_bitsandbytes, with_shardwise, with_transformers
from benchmarks.race import Race

EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
_GGUF_TYPES = ("Q4_0", "Q4_K_M", "Q8_0")


def _gguf(model, kind, scratch):
    """By llama.cpp's own converter and quantiser. LLAMA_CPP_SOURCE names the folder that has the converter."""
    wide, packed = (scratch / f"{Path(model).name}-{each}.gguf" for each in ("F16", kind))
    if not wide.exists():
        converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
        subprocess.run(
            [
                os.environ.get("LLAMA_CPP_PYTHON", sys.executable),
                converter,
                weight_files(model)[0].parent,
                "--outfile",
                wide,
                "--outtype",
                "f16",
            ],
            check=True,
            capture_output=True,
        )
    if not packed.exists():
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama_cpp.llama_model_quantize(bytes(wide), bytes(packed), ctypes.byref(settings))
    return packed


def _our_gguf(job, kind, scratch):
    return with_shardwise(replace(job, model=str(_gguf(job.model, kind, scratch))))


def _their_gguf(job, kind, scratch):
    return llama.decoding(job, _gguf(job.model, kind, scratch))


def _loading(prepare, *arguments, **options):
    """Up to the first token, because shardwise reads weights only for the first call."""
    return lambda: prepare(*arguments, **options)()


def races(options, scratch):
    job = Job(options.large_model, options.data / "wikitext2_test.txt", options.device, options.dtype, 1, 32, 1)
    experts, first_token = replace(job, model=EXPERTS, new_tokens=24), replace(job, length=4, new_tokens=1)
    small, one = replace(first_token, model=options.model), replace(experts, length=1)
    found = {
        "experts": streamed(experts, scratch, options.gpu_budget, target=20),
        "experts-cold": kept_cold(
            Race(f"{one}, in cpu=1GiB", {"shardwise": partial(with_shardwise, one, max_memory="cpu=1GiB")}),
            partial(weight_files, EXPERTS),
        ),
        "eight-bits": Race(
            str(job),
            {
                "8 bits": partial(with_shardwise, job, load_in_8bit=True),
                "half-precision weights": partial(with_shardwise, job),
                "--dtype bfloat16": partial(with_shardwise, replace(job, dtype="bfloat16")),
            },
            {"half-precision weights": 1.3, "--dtype bfloat16": 1.3},
            agree=None,
        ),
        "load": Race(
            f"Loading {small}",
            {
                "shardwise": partial(_loading, with_shardwise, small),
                "transformers": partial(_loading, with_transformers, small),
            },
            {"transformers": 1},
            warm_ups=0,
        ),
        "load-four-bits": Race(
            f"Loading {first_token}, in NF4",
            {
                "shardwise": partial(_loading, with_shardwise, first_token, load_in_4bit=True),
                "bitsandbytes": partial(_loading, with_bitsandbytes, first_token),
            },
            {"bitsandbytes": 5},
            warm_ups=0,
        ),
    }
    for model in (
        ("HuggingFaceTB/SmolLM2-360M-Instruct", options.large_model) if "LLAMA_CPP_SOURCE" in os.environ else ()
    ):
        for kind in _GGUF_TYPES:
            own = replace(job, model=model)
            contenders = {
                "shardwise": partial(_our_gguf, own, kind, scratch),
                "llama.cpp": partial(_their_gguf, own, kind, scratch),
            }
            found[f"gguf-{Path(model).name}-{kind}"] = Race(
                f"{own}, as {kind}", contenders, {"llama.cpp": 0.7}, rounding=("llama.cpp",)
            )
    return found
