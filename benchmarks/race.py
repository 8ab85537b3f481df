"""Runs contenders turn by turn, each in a process of its own, and compares their outputs, times and memory."""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Race:
    title: str
    contenders: dict[str, Callable]
    """Ours first. Each loads its model, and returns a function that does the work and gives its output."""
    agree: Callable = lambda ours, theirs: ours == theirs
    before_each: Callable | None = None
    warm_ups: int = 1
    """Untimed turns first. With none, the contenders warm themselves up."""


@dataclass
class Result:
    load_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)
    peak: int = 0
    output: object = None

    @property
    def median(self):
        return statistics.median(self.seconds)


def peak_memory():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _serve(prepare, pipe):
    try:
        import torch  # noqa: F401 (importing is not part of loading)
        from transformers import AutoModelForCausalLM, PreTrainedModel, logging  # noqa: F401

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        started = time.perf_counter()
        work = prepare()
        pipe.send(time.perf_counter() - started)
        while pipe.recv():
            started = time.perf_counter()
            output = work()
            seconds = time.perf_counter() - started
            if isinstance(output, Timed):
                seconds, output = output.seconds, output.output
            pipe.send((seconds, peak_memory(), output))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


@dataclass(frozen=True)
class Timed:
    """For work that has to time itself, to leave its own set-up out."""

    seconds: float
    output: object


def _answer(pipe):
    if isinstance(answer := pipe.recv(), Exception):
        raise answer
    return answer


def run(race, repeats):
    context = multiprocessing.get_context("spawn")
    results, pipes, processes = {}, {}, []
    try:
        for name, prepare in race.contenders.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(prepare, theirs)))
            processes[-1].start()
            theirs.close()
            results[name] = Result(load_seconds=_answer(pipes[name]))
        for turn in range(race.warm_ups + repeats):
            for name, result in results.items():
                time.sleep(0.3)  # until the last contender's threads have stopped spinning
                if race.before_each:
                    race.before_each()
                pipes[name].send(True)
                seconds, result.peak, result.output = _answer(pipes[name])
                result.seconds += [seconds] * (turn >= race.warm_ups)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results


def report(race, results):
    """Prints a Markdown table, and returns whether all outputs agree with ours."""
    ours = next(iter(results.values()))
    agreements = [bool(race.agree(ours.output, result.output)) for result in results.values()]
    print(
        f"\n{race.title}\n\n| | Seconds (range) | Times ours | Peak MiB | Load s | Same output |\n"
        "|---|---|---|---|---|---|"
    )
    for (name, result), same in zip(results.items(), agreements, strict=True):
        spread = f"{result.median:.2f} ({min(result.seconds):.2f}-{max(result.seconds):.2f})"
        cells = [name, spread, f"{result.median / ours.median:.2f}", result.peak >> 20, f"{result.load_seconds:.1f}"]
        print("|", " | ".join(map(str, [*cells, "yes" if same else "NO"])), "|", flush=True)
    return all(agreements)
