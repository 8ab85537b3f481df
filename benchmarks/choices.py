"""Times the planner's choice beside the other plans that options can force in the same budget."""

import argparse
import sys
from pathlib import Path

from benchmarks.forecasts import GPT2, LARGE, LLAMA, NEOX, TRAIN, compare, label_of

_RECOMPUTING = ["--gradient-checkpointing on", "--gradient-checkpointing off"]
_DRAFTS = ["--speculate off", "--speculate self"]
_LORA = f"{TRAIN} --max-length 128 --batch-size 4 --lora-rank 8"
CHOICES = [
    (LARGE, "generate PROMPT:30 --max-new-tokens 64 --max-memory cpu=1GiB COLD", _DRAFTS),
    (LARGE, "generate PROMPT:30 --max-new-tokens 32 --max-memory cpu=1GiB", _DRAFTS),
    (NEOX, f"generate {'PROMPT:20 ' * 8}--max-new-tokens 16 --max-memory cpu=700MiB", ["--batch-size 2"]),
    (NEOX, "eval --text TEXT --max-length 128 --max-memory cpu=700MiB", ["--batch-size 1", "--batch-size 4"]),
    (NEOX, f"{_LORA} --max-memory cpu=900MiB", [*_RECOMPUTING, "--micro-batch-tokens 128"]),
    (LLAMA, f"{_LORA} --max-memory cpu=900MiB", [*_RECOMPUTING, "--micro-batch-tokens 128"]),
    (
        NEOX,
        f"{TRAIN} --max-length 128 --batch-size 4 --max-memory cpu=1GiB",
        [*_RECOMPUTING, "--micro-batch-tokens 128"],
    ),
    (GPT2, f"{TRAIN} --max-length 64 --batch-size 2 --processes 2", ["--strategy ddp", "--strategy fsdp"]),
]
_MOST = 1.2


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.choices", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data files that docs/performance.md lists")
    parser.add_argument("only", type=int, nargs="*", help="run only these rows, counted from 1")
    options = parser.parse_args()
    print("| Model | Job | Seconds | With a forced plan |\n|---|---|---|---|")
    worst = 0
    for model, job, forced in [CHOICES[number - 1] for number in options.only] or CHOICES:
        own, *others = (compare(model, f"{job} {flags}", options.data, forecast=False)[-1] for flags in ["", *forced])
        worst = max(worst, own / min(others))
        cell = ", ".join(f"`{flags}` {seconds:.1f}" for flags, seconds in zip(forced, others, strict=True))
        print(f"| {Path(model).name} | `{label_of(job)}` | {own:.1f} | {cell} |", flush=True)
    print(f"\nThe planner's choice took at most {worst:.2f} times as long as the fastest other.")
    return worst > _MOST


if __name__ == "__main__":
    sys.exit(main())
