"""Prints each forecast beside the peak that the same job then reaches, on the host or on a GPU."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

GPT2, NEOX, LLAMA, T5 = (
    "distilbert/distilgpt2",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)
_TRAIN = "train --data TEXT --max-steps 2 --save-steps 0 --no-merge"
JOBS = [
    (GPT2, "generate PROMPT:600 --max-new-tokens 16 --num-beams 4"),
    (GPT2, "generate PROMPT:20 --max-new-tokens 16 --max-memory cpu=700MiB"),
    (GPT2, "eval --text TEXT --max-length 1024"),
    (GPT2, "eval --text TEXT --max-length 256 --processes 2"),
    (GPT2, f"{_TRAIN} --max-length 512 --batch-size 1"),
    (GPT2, f"{_TRAIN} --max-length 64 --batch-size 2 --processes 2 --strategy ddp"),
    (NEOX, "generate PROMPT:300 PROMPT:100 PROMPT:200 --max-new-tokens 8 --num-beams 2"),
    (NEOX, "generate PROMPT:1000 --max-new-tokens 8 --num-beams 8 --max-memory cpu=800MiB"),
    (NEOX, "eval --text TEXT --max-length 2048 --max-memory cpu=900MiB"),
    (NEOX, f"{_TRAIN} --max-length 256 --batch-size 1 --lora-rank 8"),
    (NEOX, f"{_TRAIN} --max-length 256 --batch-size 1 --lora-rank 8 --max-memory cpu=900MiB"),
    (NEOX, f"{_TRAIN} --max-length 64 --batch-size 2 --processes 2 --strategy fsdp"),
    (
        "EleutherAI/pythia-410m",
        f"{_TRAIN} --max-length 256 --batch-size 1 --lora-rank 8 --load-in-4bit --max-memory cpu=1200MiB",
    ),
    ("EleutherAI/pythia-410m", "generate PROMPT:100 --max-new-tokens 8 --load-in-4bit"),
    (LLAMA, "generate PROMPT:100 --max-new-tokens 16 --do-sample --num-return-sequences 8"),
    (LLAMA, "generate PROMPT:200 PROMPT:200 --max-new-tokens 8 --processes 2"),
    (LLAMA, "eval --text TEXT --max-length 512 --max-memory cpu=750MiB"),
    (LLAMA, f"{_TRAIN} --max-length 256 --batch-size 1 --gradient-checkpointing on"),
    (T5, "generate PROMPT:500 --max-new-tokens 16 --num-beams 4"),
    (T5, "eval --text TEXT --max-length 512 --stride 256"),
    (T5, "eval --text TEXT --max-length 256 --max-memory cpu=700MiB"),
    (T5, f"{_TRAIN} --max-length 256 --batch-size 2"),
]


_STEPS = "train --data TEXT --max-steps 3 --save-steps 0 --no-merge"
GPU_JOBS = [
    ("openai-community/gpt2", "generate PROMPT:600 --max-new-tokens 64 --num-beams 4"),
    ("openai-community/gpt2", f"{_STEPS} --max-length 512 --batch-size 4"),
    ("google-t5/t5-small", f"{_STEPS} --max-length 512 --batch-size 4"),
    ("LARGE", "generate PROMPT:1000 PROMPT:500 --max-new-tokens 32 --num-beams 4"),
    ("LARGE", "generate PROMPT:1000 --max-new-tokens 4 --max-memory cuda:0=4GiB"),
    ("LARGE", "eval --text TEXT --max-length 2048"),
    ("LARGE", f"{_STEPS} --max-length 1024 --batch-size 2 --lora-rank 8 --max-memory cuda:0=16GiB"),
    ("LARGE", f"{_STEPS} --max-length 1024 --batch-size 2 --lora-rank 8 --load-in-4bit --max-memory cuda:0=8GiB"),
]
_ON_GPU = (
    "import sys, torch; from shardwise.cli.main import run; status = run(sys.argv[2:]);"
    "open(sys.argv[1], 'w').write(str(torch.cuda.max_memory_reserved())); sys.exit(status)"
)


def _measure(command):
    """The sum of the high-water marks of its processes."""
    peaks = {}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children()):
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    if each.pid == process.pid or "shardwise.processes.worker" in each.cmdline():
                        peaks[each.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024
            time.sleep(0.02)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(errors.read())
    return sum(peaks.values())


def _compare(model, job, text, device):
    """The forecast and the peak, by device."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text.txt").write_text(text)
        words = [
            " ".join(text.split()[: int(word[7:]) * 3 // 4]) if word.startswith("PROMPT:") else word
            for word in job.split()
        ]
        words = [f"{scratch}/text.txt" if word == "TEXT" else word for word in words]
        words += ["--model", model, "--device", device, *(["--output-dir", f"{scratch}/run"] * (words[0] == "train"))]
        command = [sys.executable, "-m", "shardwise", *words]
        planned = subprocess.run([*command, "--dry-run", "--json"], capture_output=True, check=True)
        if device == "cpu":
            peaks = {"cpu": _measure(command)}
        else:
            peaks = {"cpu": _measure([sys.executable, "-c", _ON_GPU, f"{scratch}/peak", *words])}
            peaks[device] = int(Path(scratch, "peak").read_text())
    return {name: (json.loads(planned.stdout)["peak_bytes"][name], peak) for name, peak in peaks.items()}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.forecasts", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds wikitext2_test.txt")
    parser.add_argument("only", type=int, nargs="*", help="run only these rows, counted from 1")
    parser.add_argument("--gpu", metavar="MODEL", help="run the jobs for cuda:0, with this model of about 7B")
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs run side by side")
    options = parser.parse_args()
    text = (options.data / "wikitext2_test.txt").read_text()[:9000]
    jobs = [(model.replace("LARGE", options.gpu), job) for model, job in GPU_JOBS] if options.gpu else JOBS
    jobs = [jobs[number - 1] for number in options.only] or jobs
    print("| Model | Job | On | Forecast MiB | Measured MiB | Over by |\n|---|---|---|---|---|---|")
    excesses = []
    with ThreadPoolExecutor(options.at_once) as pool:
        results = pool.map(lambda each: _compare(*each, text, "cuda:0" if options.gpu else "cpu"), jobs)
        for (model, job), found in zip(jobs, results, strict=True):
            label = re.sub(r"train .*--no-merge", "train", job).replace(" --text TEXT", "").replace("PROMPT:", "~")
            for device, (forecast, peak) in found.items():
                excesses.append(forecast / peak - 1)
                cells = Path(model).name, f"`{label}`", device, forecast >> 20, peak >> 20, f"{excesses[-1]:.0%}"
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    return 0 if min(excesses) >= 0 and max(excesses) <= 0.15 else 1


if __name__ == "__main__":
    sys.exit(main())
