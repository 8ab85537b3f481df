"""Prints the table of a split model in docs/distributed.md, from the clock of the simulated devices.

The model is GPT-NeoX-20B, made narrower, and each card is an A100-40GB that is slowed to match, so that a product takes
as long as it would at full size. Launches are not scaled. Nothing here has run on a GPU.
"""

import argparse
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import shardwise
from shardwise.layouts.training.single import SingleProcessTrainer
from shardwise.machine.cards import CARDS
from shardwise.machine.rates import CardRates, Resource
from shardwise.planning import search
from shardwise.planning.demand import seconds
from tests.support import models
from tests.support.simulated import backend, clock

LAUNCH = 1e-5
LENGTH = 32


class Scale(NamedTuple):
    """Divides the model's width, and the tokens in a sequence."""

    width: int = 64
    tokens: int = 2048 // LENGTH
    blocks: int = 44

    def saved(self, folder):
        sizes = {"hidden_size": 6144, "intermediate_size": 24576, "vocab_size": 50432 * self.blocks // 44}
        config = transformers.GPTNeoXConfig(
            **{name: size // self.width for name, size in sizes.items()},
            num_attention_heads=64 // self.width,
            num_hidden_layers=self.blocks,
            eos_token_id=models.END,
        )
        return models.save(transformers.GPTNeoXForCausalLM(config), Path(folder))

    def speeds(self, cards):
        """Float32 stands in for two-byte numbers."""
        rates, area = CardRates(tuple(CARDS[name] for name in cards)), self.width**2 * 44 / self.blocks
        slower = {"arithmetic": area * self.tokens, "memory": area / 2, "link": self.width * self.tokens / 2}
        return [
            clock.Speeds(*(rates.of(Resource(kind, f"sim:{at}", torch.bfloat16)) / by for kind, by in slower.items()))
            for at in range(len(cards))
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
    found, step, start = [], SingleProcessTrainer.step, SingleProcessTrainer.__init__

    def started(trainer, model, plan, *others):
        found.extend([plan, seconds(plan.rates, *plan.demand.each_step)])
        start(trainer, model, plan, *others)

    def timed_step(*arguments):
        with clock.timing(speeds, LAUNCH) as timed:
            step(*arguments)
        found.insert(0, timed)
        raise _Timed

    job |= {"data": [{"input_ids": row} for row in _ids(32, LENGTH)], "batch_size": 32, "max_length": LENGTH}
    watched = mock.patch.multiple(SingleProcessTrainer, step=timed_step, __init__=started)
    with watched, tempfile.TemporaryDirectory() as scratch, suppress(_Timed):
        shardwise.train(model=folder, output_dir=scratch, **job, **options)
    return found


JOBS = {
    "score": ("Score 32 sequences", Scale(), partial(_called, _score)),
    "train": ("Train all weights on 32 sequences", Scale(), _trained),
    "read": ("Read 8 prompts", Scale(), partial(_called, partial(_generate, 8, LENGTH - 1, 1))),
    # A step's rows cannot be scaled, so this model is wider and has fewer blocks.
    "decode": ("Decode 8 tokens for 64 short prompts", Scale(8, 1, 8), partial(_called, partial(_generate, 64, 1, 8))),
}


def compared(job, cards):
    """Times the planner's layout, and then the same one with the devices taking turns."""
    _, scale, run = JOBS[job]
    speeds, options = scale.speeds(cards), {"dtype": "float32"}
    if job == "decode":  # The planner would leave it on one card, which the full model does not fit.
        options["device_map"] = {at: [2 * at, 2 * at + 1] for at in range(4)}
    with tempfile.TemporaryDirectory() as scratch, clock.planned_for(speeds):
        folder = scale.saved(scratch)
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
    for job in options.jobs or JOBS:
        timed, turns, plan, forecast = compared(job, options.cards)
        figures = (f"{each:.2f}" for each in (turns.seconds, timed.seconds, turns.seconds / timed.seconds, forecast))
        busy = " ".join(f"{share:.0%}" for share in timed.busy.values())
        print("|", " | ".join([JOBS[job][0], *figures, str(plan.settings.limit.in_flight), busy]), "|", flush=True)
        if options.waits:
            print(plan.kind, plan.settings.limit, timed.waits.most_common(4))


if __name__ == "__main__":
    main()
