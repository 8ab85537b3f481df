"""`make sweep`: checks every architecture that transformers generates text with, and writes docs/models.md."""

import argparse
import dataclasses
import fnmatch
import gc
import json
import logging
import multiprocessing
import os
import resource
import signal
import sys
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", USE_HUB_KERNELS="NO", HF_HUB_OFFLINE="1")
os.environ.update(TORCH_COMPILE_DISABLE="1")

import transformers

from shardwise.planning import activations
from shardwise.runtime import assembly
from tests.sweep import page
from tests.sweep.outcome import Outcome, examine
from tests.sweep.tiny import ARCHITECTURES

ROOT = Path(__file__).parents[2]
_CPU_SECONDS, _WALL_SECONDS, _MOST_BYTES = 90, 900, 4 << 30
_WARM_UP = "mixtral"
_PASSING_SHARE = 0.95


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, or patterns such as 'qwen*'. Default: all")
    parser.add_argument("--rerun", action="store_true", help="skip the architectures that passed last time")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at a time")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "sweep", help="where results are kept")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if not fnmatch.filter(ARCHITECTURES, name)]:
        parser.error(f"transformers generates text with no {', '.join(unknown)}")
    return arguments


def _once(function):
    """A process has one architecture, so its probe and its trace of training are the same in each layout."""
    results = {}

    def call(*args, **kwargs):
        if (key := repr(kwargs)) not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return call


def _write(path, outcome):
    path.write_text(json.dumps(dataclasses.asdict(outcome), indent=1))


def _read(path):
    return Outcome(**json.loads(path.read_text())) if path.exists() else None


def _in_a_fork(kind, path):
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.alarm(_WALL_SECONDS)
    with (
        mock.patch.object(assembly, "probe", _once(assembly.probe)),
        mock.patch.object(activations, "trace", _once(activations.trace)),
    ):
        outcome = examine(kind)
    _write(path, dataclasses.replace(outcome, seconds=round(time.process_time(), 1)))


def _run(kinds, results, jobs):
    """Gives each architecture and its outcome as it ends."""
    if len(kinds) > 1:
        examine(_WARM_UP)  # so that the forks inherit all that is imported on first use
    gc.collect()
    gc.freeze()
    waiting, running = list(reversed(kinds)), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            path = results / f"{(kind := waiting.pop())}.json"
            path.unlink(missing_ok=True)
            process = multiprocessing.get_context("fork").Process(target=_in_a_fork, args=(kind, path))
            process.start()
            running[process.sentinel] = kind, path, process
        for ended in wait(list(running)):
            kind, path, process = running.pop(ended)
            process.join()
            if process.exitcode:
                _write(path, Outcome(failed={"loading": f"It crashed or passed a limit: status {process.exitcode}."}))
            yield kind, _read(path)


def _line(kind, outcome):
    notes = [f"{task} FAILED: {text.strip().splitlines()[-1][:200]}" for task, text in outcome.failed.items()]
    notes += [f"{task} refused: {text}" for task, text in outcome.refused.items()]
    notes += [outcome.not_compared] if outcome.not_compared else []
    return f"{kind} ({outcome.seconds} s): {'; '.join(notes) or 'passes'}"


def main():
    arguments = _arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    results = arguments.results / transformers.__version__
    results.mkdir(parents=True, exist_ok=True)
    outcomes = {kind: _read(results / f"{kind}.json") for kind in ARCHITECTURES}
    chosen = [kind for kind in outcomes if any(fnmatch.fnmatch(kind, name) for name in arguments.names or "*")]
    left = [kind for kind in chosen if not (arguments.rerun and outcomes[kind] and outcomes[kind].passes)]
    for kind, outcome in _run(left, results, arguments.jobs):
        outcomes[kind] = outcome
        print(_line(kind, outcome), flush=True)
    compared = [kind for kind in chosen if not outcomes[kind].not_compared]
    passed = sum(outcomes[kind].passes for kind in compared)
    failed = [kind for kind in chosen if outcomes[kind].failed]
    print(f"{passed} of {len(compared)} pass, and {len(chosen) - len(compared)} have nothing to be compared with.")
    if failed:
        print(f"These fail, and their tracebacks are in {results}: {' '.join(failed)}")
    if not arguments.names:
        (ROOT / "docs" / "models.md").write_text(page.text(outcomes))
    return bool(failed) or (not arguments.names and passed < _PASSING_SHARE * len(compared))


if __name__ == "__main__":
    sys.exit(main())
