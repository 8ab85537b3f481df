"""Runs contenders turn by turn, each in a process of its own, and compares their outputs, times and memory."""

import multiprocessing
import operator
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from benchmarks import cold, limits

_MACHINE = "machine"


@dataclass(frozen=True)
class Race:
    title: str
    contenders: dict[str, Callable]
    """Ours first. Each loads its model, and returns a function that does the work and gives its output."""
    targets: dict[str, float] = field(default_factory=dict)
    """How many times our time each should take."""
    work: Callable | None = None
    """Gives the least bytes of weights to read and operations to do."""
    agree: Callable | None = operator.eq
    """None if the outputs cannot be compared."""
    before_each: Callable | None = None
    warm_ups: int = 1
    """Untimed turns first. With none, the contenders warm themselves up."""
    rounding: tuple[str, ...] = ()
    """Contenders that compute in a lower precision, and so are only timed."""
    cold_files: Callable | None = None
    """Gives the files that are kept out of the page cache. See `cold.kept_cold`."""


def tenfold(prepare, small, large, what):
    contenders = {f"{times} times the {what}": partial(prepare, job) for times, job in ((1, small), (10, large))}
    return Race(f"Growth with the {what}, from {small}", contenders, agree=None)


@dataclass(frozen=True)
class Timed:
    """For work that has to measure itself."""

    seconds: float
    output: object
    peak: int | None = None
    read: int = 0
    """Bytes from the disk."""


@dataclass(frozen=True)
class Stepping:
    """For work that owns its loop. `run` takes a function to call with each step's output, which waits for a turn."""

    run: Callable


@dataclass
class Result:
    load_seconds: float
    turns: list[Timed] = field(default_factory=list)

    @property
    def seconds(self):
        return [turn.seconds for turn in self.turns]


def peak_memory(process="self"):
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _serve(prepare, pipe):
    def end_turn(output):
        nonlocal started, read
        if on_gpu := torch.cuda.is_initialized():
            torch.cuda.synchronize()
        turn = output if isinstance(output, Timed) else Timed(time.perf_counter() - started, output)
        peak = torch.cuda.max_memory_reserved() if on_gpu else turn.peak or peak_memory()
        pipe.send(Timed(turn.seconds, turn.output, peak, cold.bytes_read() - read))
        pipe.recv()
        started, read = time.perf_counter(), cold.bytes_read()

    try:
        import torch  # importing is not part of loading
        from transformers import AutoModelForCausalLM, PreTrainedModel, logging  # noqa: F401

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        started, read = time.perf_counter(), cold.bytes_read()
        work = prepare()
        end_turn(None)
        if isinstance(work, Stepping):
            work.run(end_turn)
        while True:
            end_turn(work())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def _answer(pipe):
    if isinstance(answer := pipe.recv(), Exception):
        raise answer
    return answer


def _take_turn(race, pipe):
    time.sleep(0.3)  # until the last contender's threads have stopped spinning
    if race.before_each:
        race.before_each()
    pipe.send(True)
    return _answer(pipe)


def run(race, repeats, device, dtype):
    """Each contender's result, and the machine's limits, which are measured between their turns."""
    context = multiprocessing.get_context("spawn")
    results, pipes, processes = {}, {}, []
    machine = {_MACHINE: partial(limits.meter, device, dtype)} if race.work else {}
    try:
        for name, prepare in (machine | race.contenders).items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(prepare, theirs)))
            processes[-1].start()
            theirs.close()
            results[name] = Result(_answer(pipes[name]).seconds)
        for number in range(race.warm_ups + repeats):
            for name, result in results.items():
                result.turns += [_take_turn(race, pipes[name])] * (number >= race.warm_ups)
    finally:
        for process in processes:
            for helper in psutil.Process(process.pid).children():
                helper.kill()
            process.kill()
            process.join()
    return results, results.pop(_MACHINE, None)


def report(race, results, machine):
    """Prints a Markdown table, and returns whether all outputs agree with ours."""
    ours = next(iter(results.values()))
    our_time, agreed = statistics.median(ours.seconds), True
    print(f"\n{race.title}\n\n| | Seconds (range) | Times ours | Target | Peak MiB | Load s | Same output |")
    print("|---" * 7 + "|")
    for name, result in results.items():
        median, last = statistics.median(result.seconds), result.turns[-1]
        compared = race.agree is not None and name not in race.rounding
        agreed &= (same := not compared or bool(race.agree(ours.turns[-1].output, last.output)))
        cells = [
            name,
            f"{median:.3f} ({min(result.seconds):.3f}-{max(result.seconds):.3f})",
            f"{median / our_time:.2f}",
        ]
        cells += [race.targets.get(name) or "", last.peak >> 20, f"{result.load_seconds:.1f}"]
        cells += ["not compared" if not compared else "yes" if same else "NO"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if machine:
        rates = [statistics.median(each) for each in zip(*(turn.output for turn in machine.turns), strict=True)]
        print("\n" + limits.shares(race.work(), rates, our_time), flush=True)
    if race.cold_files:
        read = ", ".join(f"{name} {result.turns[-1].read / 1e9:.2f} GB" for name, result in results.items())
        rate = cold.disk_rate(race.cold_files())
        print(f"\nThe disk gives {rate / 1e9:.2f} GB/s. Read from it in a turn: {read}.", flush=True)
    return agreed
