"""`shardwise train`."""

import json
import logging

from shardwise.api.train import run_training
from shardwise.cli.announce import job
from shardwise.cli.starting import Rehearsing
from shardwise.group import Group
from shardwise.options.training import TrainOptions
from shardwise.terminal import inert

logger = logging.getLogger(__name__)


def run(group: Group, options: TrainOptions, reporting: Rehearsing) -> None:
    with job(reporting, group) as announce:
        finished = run_training(group, options, None, (), announce, reporting.dry_run, reporting.hardware)
        latest = {name: value for line in finished.metrics for name, value in line.items()}
        if reporting.json:
            print(json.dumps({"output_dir": str(finished.output_dir), **latest}))
        else:
            losses = "".join(
                f", {name} {latest[name]:.4f}"
                for name in ("loss", "eval_loss", "reward", "eval_reward_accuracy")
                if name in latest
            )
            result = "The step with the lowest evaluation loss" if options.load_best_model_at_end else "The result"
            print(inert(f"Trained to step {latest.get('step', 0)}{losses}. {result} is in {finished.output_dir}."))
