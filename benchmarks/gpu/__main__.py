"""Runs the `gpu` tests, and then each row beside its peer. A job that fails or runs long does not stop the rest."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import psutil
import torch

from benchmarks.gpu import rows
from benchmarks.gpu.isolation import isolated
from benchmarks.gpu.shapes import Setting
from shardwise.machine.host import usable_threads

ROOT = Path(__file__).parents[2]
COLUMNS = ["Blocks", "Tokens/s", "Forecast", "Of limit", "Peer", "Times peer", "Target"]
COLUMNS += ["Peak MiB", "Forecast MiB", "Note"]
_TESTS = "tests"


def _arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"the rows to run, of which '{_TESTS}' is one. Default: all")
    parser.add_argument("--tiny", action="store_true", help="tiny models on the CPU, to try this program")
    parser.add_argument("--device", help="default: cuda:0, or cpu with --tiny")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(os.environ.get("OUT", "build/gpu-check")),
        help="for the table, logs and profiles",
    )
    parser.add_argument("--scratch", type=Path, help="for up to 50 GB of checkpoints. Default: the temporary folder")
    parser.add_argument("--seconds", type=float, default=570, help="for everything")
    parser.add_argument("--row-seconds", type=float, default=100, help="for one row")
    options = parser.parse_args()
    options.device = options.device or ("cpu" if options.tiny else "cuda:0")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Install a CUDA build of it, or try --tiny")
    known = [_TESTS, *rows.rows(Setting(Path(), "cpu", tiny=True))]
    if unknown := [name for name in options.only if name not in known]:
        parser.error(f"there is no row {unknown[0]}. The rows are: {', '.join(known)}")
    if options.tiny:
        os.environ["OMP_NUM_THREADS"] = "1"
    options.only = [name for name in known if name in (options.only or known)]
    return options


def _tests(options, seconds):
    """On a CPU they are only collected, and skip."""
    workers = ["-n", str(min(len(os.sched_getaffinity(0)), 8))] if find_spec("xdist") and not options.tiny else []
    paths = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    words = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not hub", "--continue-on-collection-errors", *workers]
    with (log := options.out / "tests.log").open("w") as stream:
        try:
            status = subprocess.run(
                [*words, *paths], cwd=ROOT, stdout=stream, stderr=stream, timeout=seconds
            ).returncode
        except subprocess.TimeoutExpired:
            return {"Note": f"FAILED: stopped after {seconds:.0f} s"}
    return {"Note": "FAILED: " * bool(status) + log.read_text().strip().splitlines()[-1]}


def main():
    options, started = _arguments(), time.monotonic()
    for folder in filter(None, (options.out, options.scratch)):
        folder.mkdir(parents=True, exist_ok=True)
    card = "a CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    host = f"{usable_threads()} threads and {psutil.virtual_memory().total >> 30} GiB on the host"
    libraries = [import_module(name) for name in ("torch", "transformers", "triton") if find_spec(name)]
    versions = [f"{each.__name__} {each.__version__}" for each in libraries]
    lines = [f"On {card}, with {host}: {', '.join(versions)}.", ""]
    lines += ["| Row | " + " | ".join(COLUMNS) + " |", "|---" * (1 + len(COLUMNS)) + "|"]
    print(*lines, sep="\n", flush=True)
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        setting = Setting.of(Path(scratch), options.device, options.tiny)
        shapes = {name: row.shape for name, row in rows.rows(setting).items() if name in options.only}
        for name in options.only:
            left = min(started + options.seconds - time.monotonic(), options.row_seconds)
            if name == _TESTS:
                cells = _tests(options, left)
            else:
                cells = isolated(partial(rows.measure, setting, name, options.out), options.out / f"{name}.log", left)
                if (shape := shapes.pop(name)) not in shapes.values():
                    shutil.rmtree(setting.scratch / shape, ignore_errors=True)
            lines.append(
                f"| {name} | " + " | ".join(cells.get(column, "").replace("|", "/") for column in COLUMNS) + " |"
            )
            print(lines[-1], flush=True)
            (options.out / "table.md").write_text("\n".join(lines) + "\n")
    return any("FAILED" in line or "SKIPPED" in line for line in lines)


if __name__ == "__main__":
    sys.exit(main())
