"""`shardwise train`."""

import json

from shardwise.api.train import run_training
from shardwise.cli.announce import job
from shardwise.cli.starting import Command
from shardwise.machine.group import Group
from shardwise.options.training import TrainOptions
from shardwise.tasks.training.metrics import metrics_of_step

_SHOWN = ("loss", "eval_loss", "reward", "eval_reward_accuracy")


def run(group: Group, command: Command, options: TrainOptions) -> None:
    reporting = command.reporting
    with job(reporting, group) as announce:
        finished = run_training(group, options, None, (), announce, reporting.dry_run, command.hardware)
        exported = metrics_of_step(finished.metrics, finished.exported_step)
        last = max((line["step"] for line in finished.metrics), default=finished.exported_step)
        if reporting.json:
            print(json.dumps({"output_dir": str(finished.output_dir), **exported, "last_step": last}))
            return
        scores = [f"eval_{name.rpartition(':')[2]}" for each in options.metric for name in each.split(",")]
        losses = "".join(f", {name} {exported[name]:.4f}" for name in (*_SHOWN, *scores) if name in exported)
        best = "" if finished.exported_step == last else f", and exported the best: step {finished.exported_step}"
        print(f"Trained to step {last}{best}{losses}. The result is in {finished.output_dir}.")
