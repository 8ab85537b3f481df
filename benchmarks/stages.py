"""Prints the table of a split model in docs/distributed.md, from the clock of the simulated devices.

The model is GPT-NeoX-20B at a 64th of its width, and each card is an A100-40GB that is slowed to match, so that every
operation takes as long as it would at full size. Launches are not scaled. Nothing here has run on a GPU.
"""

import argparse
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers

import shardwise
from shardwise.layouts.training.base import Trainer
from shardwise.machine.cards import CARDS
from shardwise.machine.rates import CardRates, Resource
from shardwise.planning import search
from shardwise.planning.demand import seconds
from shardwise.planning.workloads import base
from tests.support import models
from tests.support.simulated import backend, clock

SCALE = 64
LAUNCH = 1e-5
LENGTH = 2048 // SCALE
_SHAPE = {"hidden_size": 6144 // SCALE, "intermediate_size": 24576 // SCALE, "vocab_size": 50432 // SCALE}
_SHAPE |= {"num_attention_heads": 1, "num_hidden_layers": 44, "tie_word_embeddings": False}


def speeds_of(names, token_scale):
    """A product has two scaled sides, and a third if tokens are scaled. Float32 stands in for two-byte numbers."""
    rates = CardRates(tuple(CARDS[name] for name in names))
    slower = {"arithmetic": SCALE**2 * token_scale, "memory": SCALE**2 / 2, "link": SCALE**2 / 2}
    return [
        clock.Speeds(*(rates.of(Resource(kind, f"sim:{at}", torch.bfloat16)) / by for kind, by in slower.items()))
        for at in range(len(names))
    ]


def _ids(rows, length, seed=0):
    return torch.randint(2, 258, (rows, length), generator=torch.Generator().manual_seed(seed)).tolist()


def _called(call, folder, speeds, options):
    """The first call moves the weights, and captures any graphs."""
    with shardwise.load(folder, **options) as lm:
        call(lm, 0)
        with clock.timing(speeds, LAUNCH) as timed:
            call(lm, 1)
        return timed, lm.plan, lm.plan.seconds


def _score(lm, seed):
    lm.score([(row[:1], row[1:]) for row in _ids(32, LENGTH, seed)])


def _generate(rows, length, new, lm, seed):
    lm.generate(_ids(rows, length, seed), min_new_tokens=new, max_new_tokens=new, speculate="off")


class _Timed(BaseException):
    """Ends a run after its first step."""


def _trained(folder, speeds, options, **job):
    found, step, start = [], Trainer.step, Trainer.__init__

    def started(trainer, model, plan, *others):
        found.extend([plan, seconds(plan.rates, *plan.demand.each_step)])
        start(trainer, model, plan, *others)

    def timed_step(*arguments):
        with clock.timing(speeds, LAUNCH) as timed:
            step(*arguments)
        found.insert(0, timed)
        raise _Timed

    job |= {"data": [{"input_ids": row} for row in _ids(32, LENGTH)], "batch_size": 32, "max_length": LENGTH}
    with mock.patch.object(Trainer, "step", timed_step), mock.patch.object(Trainer, "__init__", started):
        with tempfile.TemporaryDirectory() as scratch, suppress(_Timed):
            shardwise.train(model=folder, output_dir=scratch, **job, **options)
    return found


JOBS = {
    "score": ("Score 32 x 2048 tokens", SCALE, partial(_called, _score)),
    "train": ("Train all weights, 32 x 2048 tokens a step", SCALE, _trained),
    "lora": ("The same with LoRA", SCALE, partial(_trained, lora_rank=1, gradient_checkpointing="on")),
    "read": ("Read 8 prompts of 1984 tokens", SCALE, partial(_called, partial(_generate, 8, LENGTH - 1, 1))),
    "decode": ("Decode 16 tokens for 64 short prompts", 1, partial(_called, partial(_generate, 64, 2, 16))),
}


def compared(folder, job, cards):
    """Times the planner's layout, and then the same one with the devices taking turns."""
    _, token_scale, run = JOBS[job]
    speeds, options = speeds_of(cards, token_scale), {"dtype": "float32"}
    with ExitStack() as patches:
        patches.enter_context(clock.planned_for(speeds))
        patches.enter_context(mock.patch.object(base, "MOST_TOKENS", base.MOST_TOKENS // token_scale))
        if job == "decode":  # It is no faster on four cards than on one that has room, so none is given room.
            options["device_map"] = {at: list(range(11 * at, 11 * at + 11)) for at in range(4)}
        timed, plan, forecast = run(folder, speeds, options)
        with mock.patch.object(search, "overlaps", return_value=False):
            turns, _, _ = run(folder, speeds, options | {"device_map": plan.device_map})
    return timed, turns, plan, forecast


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.stages", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}. Default: all")
    parser.add_argument("--cards", nargs=4, default=["A100-40GB"] * 4, choices=CARDS)
    parser.add_argument("--waits", action="store_true", help="name the lines at which the host waited")
    options = parser.parse_args()
    backend.install()
    print("| Job | In turns, s | Planned, s | Times as fast | Forecast, s | In flight | Busy, by card |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        config = transformers.GPTNeoXConfig(**_SHAPE, bos_token_id=models.END, eos_token_id=models.END)
        folder = models.save(transformers.GPTNeoXForCausalLM(config), Path(scratch))
        for job in options.jobs or JOBS:
            timed, turns, plan, forecast = compared(folder, job, options.cards)
            figures = (f"{each:.2f}" for each in (turns.seconds, timed.seconds, turns.seconds / timed.seconds, forecast))
            busy = " ".join(f"{share:.0%}" for share in timed.busy.values())
            print("|", " | ".join([JOBS[job][0], *figures, str(plan.settings.limit.in_flight), busy]), "|", flush=True)
            if options.waits:
                print(plan.kind, plan.settings.limit, timed.waits.most_common(4))


if __name__ == "__main__":
    main()
