"""Prints each forecast beside the memory and the time that the same job then takes on the host."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.cold import weight_files

GPT2, NEOX, LLAMA, T5 = (
    "distilbert/distilgpt2",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
)
LARGE, EXPERTS = "EleutherAI/pythia-410m", "ibm-granite/granite-3.1-1b-a400m-instruct"
TRAIN = "train --data TEXT --max-steps 2 --save-steps 0 --no-merge"
JOBS = [
    (GPT2, "generate PROMPT:600 --max-new-tokens 16 --num-beams 4"),
    (GPT2, "generate PROMPT:20 --max-new-tokens 16 --max-memory cpu=700MiB"),
    (GPT2, "eval --text TEXT --max-length 1024"),
    (GPT2, "eval --text TEXT --max-length 256 --processes 2"),
    (GPT2, f"{TRAIN} --max-length 512 --batch-size 1"),
    (GPT2, f"{TRAIN} --max-length 64 --batch-size 2 --processes 2 --strategy ddp"),
    (NEOX, "generate PROMPT:300 PROMPT:100 PROMPT:200 --max-new-tokens 8 --num-beams 2"),
    (NEOX, "generate PROMPT:1000 --max-new-tokens 8 --num-beams 8 --max-memory cpu=800MiB"),
    (NEOX, "eval --text TEXT --max-length 2048 --max-memory cpu=900MiB"),
    (NEOX, f"{TRAIN} --max-length 256 --batch-size 1 --lora-rank 8"),
    (NEOX, f"{TRAIN} --max-length 256 --batch-size 1 --lora-rank 8 --max-memory cpu=900MiB"),
    (NEOX, f"{TRAIN} --max-length 64 --batch-size 2 --processes 2 --strategy fsdp"),
    (
        "EleutherAI/pythia-410m",
        f"{TRAIN} --max-length 256 --batch-size 1 --lora-rank 8 --load-in-4bit --max-memory cpu=1200MiB",
    ),
    ("EleutherAI/pythia-410m", "generate PROMPT:100 --max-new-tokens 8 --load-in-4bit"),
    (LLAMA, "generate PROMPT:100 --max-new-tokens 16 --do-sample --num-return-sequences 8"),
    (LLAMA, "generate PROMPT:200 PROMPT:200 --max-new-tokens 8 --processes 2"),
    (LLAMA, "eval --text TEXT --max-length 512 --max-memory cpu=750MiB"),
    (LLAMA, f"{TRAIN} --max-length 256 --batch-size 1 --gradient-checkpointing on"),
    (T5, "generate PROMPT:500 --max-new-tokens 16 --num-beams 4"),
    (T5, "eval --text TEXT --max-length 512 --stride 256"),
    (T5, "eval --text TEXT --max-length 256 --max-memory cpu=700MiB"),
    (T5, f"{TRAIN} --max-length 256 --batch-size 2"),
    (LARGE, "generate PROMPT:30 --max-new-tokens 24 --max-memory cpu=1GiB"),
    (LARGE, "generate PROMPT:30 --max-new-tokens 24 --max-memory cpu=1GiB --speculate off COLD"),
    (LARGE, "generate PROMPT:30 --max-new-tokens 48 --max-memory cpu=1GiB --speculate self COLD"),
    (EXPERTS, "generate PROMPT:30 --max-new-tokens 24 --max-memory cpu=1GiB"),
    (NEOX, f"{TRAIN} --max-length 256 --batch-size 4 --max-memory cpu=1GiB"),
    (GPT2, f"{TRAIN} --objective dpo --data TREES --max-length 256 --batch-size 2"),
    (
        LLAMA,
        f"{TRAIN} --objective distill --teacher-model {LLAMA.replace('135', '360')} "
        "--lora-rank 8 --max-length 128 --batch-size 2 --max-memory cpu=1500MiB",
    ),
    (GPT2, f"{TRAIN} --objective grpo --data ASKED --reward-funcs REWARD --max-completion-length 32 --batch-size 2"),
]
_SMALL, _MIDDLE, _T5 = "EleutherAI/pythia-70m", "openai-community/gpt2", "google-t5/t5-small"
_DEEP, _MIXTURE = LLAMA.replace("135", "360"), "random/mixture"
CALIBRATION = [
    (model, job)
    for model in (_SMALL, _MIDDLE, _DEEP, _T5)
    for job in (
        "generate PROMPT:20 --max-new-tokens 48",
        "generate PROMPT:20 --max-new-tokens 24 --max-memory cpu=680MiB",
        "generate PROMPT:400 --max-new-tokens 12 --num-beams 4",
        "generate PROMPT:400 --max-new-tokens 4 --num-beams 4 --max-memory cpu=720MiB",
        "eval --text TEXT --max-length 512" + " --max-memory cpu=800MiB" * ("360" in model),
        *["eval --text TEXT --max-length 256 --max-memory cpu=700MiB"] * ("360" not in model),
        f"{TRAIN} --max-length 192 --batch-size 1 --lora-rank 8",
        f"{TRAIN} --max-length 128 --batch-size 1 --lora-rank 8 --max-memory cpu=820MiB",
        *[f"{TRAIN} --max-length 256 --batch-size 2"] * ("360" not in model),
    )
]
CALIBRATION += [
    (_SMALL, "eval --text TEXT --max-length 2048"),
    (_SMALL, "eval --text TEXT --max-length 256 --processes 2"),
    (_SMALL, f"{TRAIN} --max-length 32 --batch-size 1"),
    (_SMALL, f"{TRAIN} --max-length 64 --batch-size 2 --processes 2 --strategy ddp"),
    (_SMALL, f"{TRAIN} --max-length 64 --batch-size 2 --processes 2 --strategy fsdp"),
    (_SMALL, f"{TRAIN} --max-length 256 --batch-size 4 --max-memory cpu=800MiB"),
    (_SMALL, f"{TRAIN} --objective dpo --data TREES --max-length 256 --batch-size 2"),
    (_SMALL, f"{TRAIN} --objective distill --teacher-model {_SMALL} --max-length 128 --batch-size 2"),
    (_SMALL, f"{TRAIN} --objective grpo --data ASKED --reward-funcs REWARD --max-completion-length 32 --batch-size 2"),
    (_MIDDLE, f"{TRAIN} --max-length 128 --batch-size 1 --gradient-checkpointing on"),
    (_MIDDLE, "generate PROMPT:100 --max-new-tokens 16 --do-sample --num-return-sequences 8"),
    (_DEEP, "generate PROMPT:100 --max-new-tokens 16 --load-in-4bit"),
    (_DEEP, "generate PROMPT:30 --max-new-tokens 16 --max-memory cpu=900MiB --speculate off COLD"),
    (_DEEP, "generate PROMPT:30 --max-new-tokens 48 --max-memory cpu=900MiB --speculate self COLD"),
    (_MIDDLE, "generate PROMPT:30 --max-new-tokens 12 --max-memory cpu=700MiB --speculate off COLD"),
    (_MIXTURE, "generate PROMPT:30 --max-new-tokens 48 --max-memory cpu=800MiB"),
    (_MIXTURE, "generate PROMPT:100 --max-new-tokens 24 --max-memory cpu=900MiB"),
]
"""Other models than those of JOBS. The constants of the time's forecast are set on these."""
_WHEN_COLD = (
    "import sys; from benchmarks import cold; from shardwise.cli.main import run; from unittest import mock;"
    "mock.patch('shardwise.machine.rates.free_host_memory', lambda: 0).start();"
    "cold.after_every_pass(lambda: cold.drop(cold.weight_files(sys.argv[1])), ours=True); sys.exit(run(sys.argv[2:]))"
)


def measure(command):
    """The sum of the high-water marks of its processes, and its standard error."""
    peaks = {}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children()):
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    if each.pid == process.pid or "shardwise.machine.processes.worker" in each.cmdline():
                        peaks[each.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024
            time.sleep(0.02)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(errors.read())
        return sum(peaks.values()), errors.read()


def _random_mixture(folder):
    import torch
    import transformers

    sizes = {"hidden_size": 768, "moe_intermediate_size": 640, "num_attention_heads": 12, "num_hidden_layers": 16}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=24, num_experts_per_tok=4, vocab_size=50304)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(_SMALL).save_pretrained(folder)
    os.sync()
    return str(folder)


def compare(model, job, data, *, forecast=True):
    """The forecast and the measurement, of the peak and then of the time."""
    text = (data / "wikitext2_test.txt").read_text()[:9000]
    with tempfile.TemporaryDirectory() as scratch:
        model = _random_mixture(Path(scratch, "mixture")) if model == _MIXTURE else model
        Path(scratch, "text.txt").write_text(text)
        Path(scratch, "asked.jsonl").write_text(
            "\n".join(json.dumps({"prompt": text[at:][:300]}) for at in range(0, 2000, 500))
        )
        Path(scratch, "reward.py").write_text(
            "def spaces(completions):\n    return [each.count(' ') + len(each) / 99 for each in completions]"
        )
        stand_ins = {
            "TEXT": f"{scratch}/text.txt",
            "ASKED": f"{scratch}/asked.jsonl",
            "REWARD": f"{scratch}/reward.py:spaces",
            "TREES": str(data / "oasst_en_100_tree.jsonl"),
        }
        job = job.replace("--data TEXT ", "") if job.count("--data") > 1 else job
        job = re.sub(r"--max-new-tokens (\d+)", r"\g<0> --min-new-tokens \1", job)
        words = [
            " ".join(text.split()[: int(word[7:]) * 3 // 4])
            if word.startswith("PROMPT:")
            else stand_ins.get(word, word)
            for word in job.split()
            if word != "COLD"
        ]
        words += ["--model", model, "--device", "cpu", *(["--output-dir", f"{scratch}/run"] * (words[0] == "train"))]
        command = [sys.executable, *(("-c", _WHEN_COLD, model) if "COLD" in job else ("-m", "shardwise")), *words]
        planned = {"peak_bytes": {"cpu": None}, "seconds": None}
        if forecast:
            dry_run = subprocess.run([*command, "--dry-run", "--json"], capture_output=True, check=True)
            planned = json.loads(dry_run.stdout)
        for path in () if "COLD" in job else weight_files(model):  # an idle system may have dropped them
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
        peak, errors = measure(command)
        seconds = sum(map(float, re.findall(r"tokens in ([\d.]+) s", errors)))
        if words[0] == "train":
            seconds += sum(
                json.loads(line).get("seconds", 0)
                for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()
            )
    return planned["peak_bytes"]["cpu"], peak, planned["seconds"], seconds


def label_of(job):
    label = re.sub(r"train .*--no-merge", "train", job).replace("PROMPT:", "~").replace("HuggingFaceTB/", "")
    return re.sub(r" --[a-z-]+ [A-Z]+\b", "", label).replace(" COLD", "`, `cold")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.forecasts", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("only", type=int, nargs="*", help="run only these rows, counted from 1")
    parser.add_argument("--calibration", action="store_true", help="run the jobs on which the constants are set")
    options = parser.parse_args()
    jobs = CALIBRATION if options.calibration else JOBS
    print("| Model | Job | Forecast MiB | Measured MiB | Over by | Forecast s | Measured s |\n" + "|---" * 7 + "|")
    excesses, ratios = [], []
    for model, job in [jobs[number - 1] for number in options.only] or jobs:
        forecast, peak, expected, seconds = compare(model, job, options.data)
        excesses.append(forecast / peak - 1)
        ratios.append(seconds / expected)
        cells = (
            Path(model).name,
            f"`{label_of(job)}`",
            forecast >> 20,
            peak >> 20,
            f"{excesses[-1]:.0%}",
            f"{expected:.2f}",
            f"{seconds:.2f}",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    near = sum(0.75 <= ratio <= 1.25 for ratio in ratios)
    print(f"\n{near} of {len(ratios)} took within 25% of their forecast.")
    print(f"All took {min(ratios):.2f} to {max(ratios):.2f} times it.")
    return not (
        min(excesses) >= 0
        and max(excesses) <= 0.15
        and near >= 0.9 * len(ratios)
        and 0.5 <= min(ratios) <= max(ratios) <= 2
    )


if __name__ == "__main__":
    sys.exit(main())
