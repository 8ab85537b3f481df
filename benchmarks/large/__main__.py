"""Times models at their true size, beside llama.cpp. Rates are tokens a second, and a ratio is ours over the peer's."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch

from benchmarks.large import table
from benchmarks.large.peer import HOME, LlamaCpp
from benchmarks.large.rows import ROWS, Setting, given_file

_REPOSITORY = Path(__file__).parents[2]


def _parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.large", description=__doc__, epilog=f"Rows: {', '.join(ROWS)}"
    )
    parser.add_argument("only", nargs="*", help="run only the rows whose names start with these, or these GGUF files")
    parser.add_argument("--scale", type=float, default=1, help="for a quick trial, this share of blocks and budgets")
    parser.add_argument("--prompt", type=int, default=512, help="the tokens to read")
    parser.add_argument("--new-tokens", type=int, default=32, help="the tokens to write")
    parser.add_argument("--repeats", type=int, default=2, help="the turns of each program, in the rows that are quick")
    parser.add_argument("--alone", action="store_true", help="leave out llama.cpp's timed turns")
    parser.add_argument("--no-lora", action="store_true", help="leave out the LoRA steps on the largest models")
    parser.add_argument("--models", type=Path, default=HOME / "models", help="keeps the real models' GGUF files")
    parser.add_argument("--scratch", type=Path, default=HOME, help="a folder on a disk with 45 GB free")
    parser.add_argument("--text", type=Path, default=_REPOSITORY / "docs/architecture.md", help="for the real models")
    return parser


def _chosen(parser, names):
    chosen = {}
    for name in names or [""]:
        if name.endswith(".gguf"):
            chosen[name] = partial(given_file, Path(name))
        elif name in ROWS:
            chosen[name] = ROWS[name]
        elif matching := {each: row for each, row in ROWS.items() if each.startswith(name)}:
            chosen |= matching
        else:
            parser.error(f"no row starts with {name}. The rows are: {', '.join(ROWS)}")
    return chosen


def main():
    parser = _parser()
    options = parser.parse_args()
    chosen, failed = _chosen(parser, options.only), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The checkpoint is then removed, as after Ctrl-C.
    os.environ["TQDM_DISABLE"] = "1"
    options.scratch.mkdir(parents=True, exist_ok=True)
    llama = LlamaCpp(HOME / "llama.cpp", options.models, torch.get_num_threads())
    print(table.HEADING, flush=True)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        sizes = options.scale, options.prompt, options.new_tokens, options.repeats
        setting = Setting(llama, Path(scratch), options.text, *sizes, alone=options.alone, lora=not options.no_lora)
        for name, row in chosen.items():
            started = time.perf_counter()
            try:
                row(setting)
            except Exception:
                failed = True
                traceback.print_exc()
                table.show(name, "FAILED")
            print(f"{name} took {time.perf_counter() - started:.0f} s.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
