"""Runs shardwise in a process of its own, from Python or as the command, and measures it."""

import json
import mmap
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from benchmarks import cold
from benchmarks.large.peer import output_of
from benchmarks.large.table import Measured
from benchmarks.race import peak_memory

_COMMAND = sys.executable, "-m", "shardwise"


def _serve(pipe, kind, arguments):
    try:
        served = kind(*arguments)
        pipe.send(None)
        while True:
            method, given = pipe.recv()
            pipe.send(getattr(served, method)(*given))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


@contextmanager
def apart(kind, *arguments, fresh=False):
    """Makes `kind(*arguments)` in another process, and yields a function that calls one of its methods by name.

    A fork starts seconds sooner. A `fresh` interpreter's peak counts all of the libraries' pages, as a user's does.
    """
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload(["shardwise.api.load", __name__])
    pipe, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, kind, arguments))

    def answer():
        if isinstance(given := pipe.recv(), Exception):
            raise given
        return given

    def call(method, *given):
        time.sleep(0.2)  # The last program's threads stop spinning meanwhile.
        pipe.send((method, given))
        return answer()

    process.start()
    try:
        theirs.close()
        answer()
        yield call
    finally:
        process.kill()
        process.join()


class Ballast:
    """Holds all of the machine's free memory but `left` bytes, so that the page cache cannot have it."""

    def __init__(self, left):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, the system ends this process first.
        size = max(psutil.virtual_memory().available - left, mmap.PAGESIZE)
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(self._pages, np.uint8)[:: mmap.PAGESIZE] = 1

    def check(self):
        """A call fails if the system has ended this process."""


class Model:
    """Generates from random tokens, as llama-bench does. No prompt is repeated, so the prefix cache never helps."""

    def __init__(self, path, budget=None, routed=False):
        import shardwise

        self._model = shardwise.load(path, device="cpu", max_memory=budget and {"cpu": budget}, speculate="off")
        self._random, self._vocabulary = random.Random(0), range(len(self._model.tokenizer))
        # A greedy search soon repeats itself, and would keep choosing the same few experts. So each step still picks
        # a token, but is fed a random one, as in llama-bench.
        if routed:
            mock.patch("shardwise.tasks.generation.job.Job.next_tokens", lambda _: self._tokens(1)).start()

    def _tokens(self, count):
        return self._random.choices(self._vocabulary, k=count)

    def generate(self, length, new_tokens):
        return _timed(self._model, self._tokens(length), max(length, new_tokens), new_tokens, do_sample=False)[0]

    def routing(self):
        """Describes what the cache of streamed experts has done since this was last called."""
        if not (cache := self._model._session.model.expert_cache):
            return ""
        counts, cache.counts = cache.counts, Counter()
        kept, right = counts["kept"] / max(counts["used"], 1), counts["right"] / max(counts["guessed"], 1)
        room = cache.room / len(cache._experts)
        guesses = f"{right:.0%} of {counts['guessed']} guesses were right." if counts["guessed"] else ""
        return f"The cache has room for {room:.0%} of the experts, and had {kept:.0%} of those chosen. {guesses}"


class ColdExperts(Model):
    """Continues a real text, as on a machine whose page cache has no room for the experts."""

    def __init__(self, path, budget, text):
        for module in ("machine.rates", "runtime.layers.expert_cache"):
            mock.patch(f"shardwise.{module}.free_host_memory", lambda: 0).start()
        super().__init__(path, budget)
        self._ids = self._model.tokenizer.encode(text, verbose=False)

    def generate(self, turn, new_tokens):
        self._model.generate(prompt := self._ids[32 * turn :][:32], max_new_tokens=1)  # The prefix cache keeps it.
        self.routing()
        return _timed(self._model, prompt, new_tokens, new_tokens, temperature=1.0, seed=0)[0]


class ColdModel:
    """Continues a real text, and drops the weights from the page cache after every pass."""

    def __init__(self, name, budget, speculate, text):
        import shardwise

        mock.patch("shardwise.machine.rates.free_host_memory", lambda: 0).start()  # The forecast then counts the disk.
        self._model = shardwise.load(name, device="cpu", max_memory={"cpu": budget}, speculate=speculate)
        self._ids = self._model.tokenizer.encode(text, verbose=False)
        cold.after_every_pass(lambda: cold.drop(cold.weight_files(name)), ours=True)

    def generate(self, turn, new_tokens):
        return _timed(self._model, self._ids[32 * turn :][:32], new_tokens, new_tokens, do_sample=False)


def _timed(model, prompt, counted, new_tokens, **search):
    """Returns the measurement and the new tokens."""
    read, started = cold.bytes_read(), time.perf_counter()
    found = model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, **search)
    seconds, read = time.perf_counter() - started, cold.bytes_read() - read
    return Measured(counted, seconds, model.plan.seconds, peak_memory(), read), found[0][0].token_ids


@dataclass(frozen=True)
class Finished:
    seconds: float
    """From start to exit."""
    peak: int
    read: int
    system_seconds: float
    errors: str


def command(*arguments):
    """Runs the command. The system's count of its peak begins at this process's, so that is reset first."""
    Path("/proc/self/clear_refs").write_text("5")
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen([*_COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=errors) as process:
            try:
                _, status, usage = os.wait4(process.pid, 0)
            finally:
                process.kill()
        errors.seek(0)
        if status:
            raise RuntimeError(errors.read())
        seconds = time.perf_counter() - started
        return Finished(seconds, usage.ru_maxrss << 10, usage.ru_inblock * 512, usage.ru_stime, errors.read())


def train(model, scratch, *flags, rows=1, length, steps=1, budget=None):
    """Trains on random tokens. Returns the steps' measurement, the whole command's, and the last loss."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        data, run, draw = Path(folder, "data.jsonl"), Path(folder, "run"), random.Random(0)
        examples = ({"input_ids": draw.choices(range(50_000), k=length)} for _ in range(rows * steps))
        data.write_text("".join(json.dumps(example) + "\n" for example in examples))
        arguments = ["train", "--model", model, "--data", data, "--output-dir", run, "--device", "cpu", *flags]
        arguments += ["--batch-size", rows, "--max-length", length, "--max-steps", steps, "--save-steps", 0]
        arguments += ["--max-memory", f"cpu={budget}"] if budget else []
        forecast = json.loads(output_of(*_COMMAND, *arguments, "--dry-run", "--json"))["seconds"]
        whole = command(*arguments)
        lines = [line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "loss" in line]
    seconds = sum(line["seconds"] for line in lines)
    return Measured(rows * length * steps, seconds, forecast, whole.peak, whole.read), whole, lines[-1]["loss"]
