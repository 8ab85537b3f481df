"""Long sequences: peaks beside their forecasts, an 8-bit cache's perplexity, and forecasts for Llama-8B.

The times of tiles and of a spilled cache are the `long` workloads of `python -m benchmarks`.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import decoding, training
from benchmarks.forecasts import measure
from benchmarks.race import Race

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
_PROMPT, _EXAMPLE, _TIMED_EXAMPLE = 8000, 32768, 4096
_WINDOWS, _WINDOW, _CHUNK = 8, 4096, 256
_SPILLING = "640MiB"


def _four_blocks(scratch):
    """Returns a folder with four random blocks of SmolLM2-135M's shape."""
    import transformers

    if not (folder := scratch / "four-blocks").exists():
        config = transformers.AutoConfig.from_pretrained(SMALL, num_hidden_layers=4, max_position_embeddings=_EXAMPLE)
        transformers.set_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return str(folder)


def _ids(data, count, model=SMALL):
    from transformers import AutoTokenizer

    text = (data / "wikitext2_test.txt").read_text()[: 8 * count]
    return AutoTokenizer.from_pretrained(model).encode(text, verbose=False)[:count]


class _OneExample(training.Job):
    def rows(self):
        return [dict.fromkeys(("input_ids", "labels"), _ids(self.data, _TIMED_EXAMPLE))]


def _lora_steps(options, scratch, tile):
    job = _OneExample(_four_blocks(scratch), options.device, options.data, chats=False, dtype=options.dtype)
    settings = {"lora_rank": 16, "dropout": 0.0, "max_length": _TIMED_EXAMPLE, "gradient_checkpointing": "on"}
    return training.with_shardwise(job, **settings, tile_tokens=tile)


def races(options, scratch):
    job = decoding.Job(SMALL, options.data / "wikitext2_test.txt", "cpu", "float32", 1, _PROMPT, 1)
    tiles = {"tiles of 512": 512, "tiles of 2048": 2048, "recomputation alone": None}
    return {
        "long-tiles": Race(
            f"A LoRA step on 4 blocks of SmolLM2-135M's shape, with one example of {_TIMED_EXAMPLE} tokens",
            {name: partial(_lora_steps, options, scratch, tile) for name, tile in tiles.items()},
            {"recomputation alone": 0.87},
            agree=partial(math.isclose, rel_tol=1e-5),
        ),
        "long-spill": Race(
            str(job),
            {
                f"in cpu={_SPILLING}": partial(decoding.with_shardwise, job, max_memory={"cpu": _SPILLING}),
                "resident": partial(decoding.with_shardwise, job),
            },
            {"resident": 0.5},
            warm_ups=0,
        ),
    }


def _fits_its_forecast(*words):
    command = [sys.executable, "-m", "shardwise", *map(str, words), "--device", "cpu"]
    plan = json.loads(subprocess.run([*command, "--dry-run", "--json"], capture_output=True, check=True).stdout)
    forecast, (peak, errors) = plan["peak_bytes"]["cpu"], measure(command)
    print(f"{errors}\nThe forecast was {forecast >> 20} MiB, and the peak {peak >> 20} MiB.")
    return peak <= forecast


def example(data, scratch):
    (path := scratch / "example.jsonl").write_text(
        json.dumps(dict.fromkeys(("input_ids", "labels"), _ids(data, _EXAMPLE)))
    )
    job = f"--lora-rank 16 --max-length {_EXAMPLE} --batch-size 1 --max-steps 1 --no-merge --max-memory cpu=1280MiB"
    files = "--model", _four_blocks(scratch), "--data", path, "--output-dir", scratch / "run"
    return _fits_its_forecast("train", *files, *job.split())


def prompt(data, scratch):
    from transformers import AutoTokenizer

    (path := scratch / "prompt.txt").write_text(AutoTokenizer.from_pretrained(SMALL).decode(_ids(data, _PROMPT)))
    job = f"--max-new-tokens 32 --min-new-tokens 32 --max-memory cpu={_SPILLING}"
    return _fits_its_forecast("generate", SMALL, "--prompt-file", path, *job.split())


def _perplexity(ids, cache_dtype):
    """Reads each window in chunks through the cache, and scores every token but its first."""
    import torch

    import shardwise
    from shardwise.machine.process import process_settings
    from shardwise.runtime.decode.decoding import Prompt
    from shardwise.tasks.generation.capacity import Capacity

    with shardwise.load(LARGER, device="cpu", kv_cache_dtype=cache_dtype) as lm, process_settings():
        # A pass gives as many positions' logits as the plan has rows.
        reader, loss = lm._session.planner.lay_out(Capacity(1, _WINDOW, _WINDOW, 1, 1, _CHUNK)).runner.decoding(), 0.0
        for window in torch.tensor(ids).split(_WINDOW):
            row = reader.admit(Prompt(window.tolist(), 0, all_logits=True))
            while row.unread:
                start, logits = row.length, reader.read([row])[row]
                targets = window[start + 1 : row.length + 1]
                loss += torch.nn.functional.cross_entropy(logits[: len(targets)], targets, reduction="sum").item()
            reader.free(row, keep=False)
        stored = {each.dtype for each in reader._cache.pools[0].tensors.values()}
    found = math.exp(loss / _WINDOWS / (_WINDOW - 1))
    print(f"With a cache in {', '.join(map(str, stored))}, the perplexity is {found:.4f}.", flush=True)
    return found


def perplexity(data, _scratch):
    ids = _ids(data, _WINDOWS * _WINDOW, LARGER)
    change = _perplexity(ids, "int8") / _perplexity(ids, "auto") - 1
    print(f"The 8-bit cache changes it by {change:+.3%}.")
    return abs(change) <= 0.005


def forecasts(_data, scratch):
    import shardwise
    from benchmarks.plans import LLAMA_8B

    LLAMA_8B.save_pretrained(scratch)
    jobs = {
        "QLoRA, one example": {"task": "train", "lora_rank": 16, "load_in_4bit": True, "batch_size": 1},
        "Generating 1,024 tokens": {"max_new_tokens": 1024},
        "The same with the 8-bit cache": {"max_new_tokens": 1024, "kv_cache_dtype": "int8"},
    }
    for name, job in jobs.items():
        plan = shardwise.plan(scratch, hardware="1xRTX4090", max_memory={"cpu": "64GiB"}, max_length=131072, **job)
        peaks = ", ".join(f"{size / 2**30:.1f} GiB on {device}" for device, size in plan.peak_bytes.items())
        print(f"{name}: {plan.kind}; {peaks}; {plan.seconds:.0f} s", flush=True)
    return True  # A plan that does not fit has raised.


def main():
    rows = {each.__name__: each for each in (example, prompt, perplexity, forecasts)}
    parser = argparse.ArgumentParser("python -m benchmarks.long_sequences", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("only", nargs="*", help=f"run only these of {', '.join(rows)}")
    options, met = parser.parse_args(), []
    for name in options.only or rows:
        with tempfile.TemporaryDirectory() as scratch:
            met.append(rows[name](options.data, Path(scratch)))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
