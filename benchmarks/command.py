"""The whole command, from start to exit, beside a plain transformers script."""

import resource
import subprocess
import sys
import time
from functools import partial

from benchmarks.race import Race, Timed

_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
name, device, prompt = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
inputs = tokenizer(prompt, return_tensors="pt").to(device)
print(tokenizer.decode(model.to(device).generate(**inputs, max_new_tokens=16)[0, inputs.input_ids.shape[1] :]))
"""


def _contender(*arguments):
    def work():
        started = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        return Timed(time.perf_counter() - started, done.stdout, peak)

    return work


def races(options, scratch):
    flags = "--max-new-tokens", "16", "--device", options.device, "--dtype", "float32"
    contenders = {
        "shardwise": partial(_contender, "-m", "shardwise", "generate", options.model, "The sky", *flags),
        "transformers": partial(_contender, "-c", _SCRIPT, options.model, options.device, "The sky"),
    }
    return {"command": Race(f"{options.model}, 16 new tokens, start to exit", contenders, {"transformers": 0.91})}
