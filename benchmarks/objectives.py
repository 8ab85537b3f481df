"""DPO and GRPO beside TRL, in full. Every step has the same pairs or prompts."""

import json
import tempfile
from functools import partial

from benchmarks.race import Race, Stepping, Timed

_ENDLESS, _RATE, _LENGTH = 1000, 1e-6, 512
_GRPO = {"num_generations": 8, "max_completion_length": 64}


def _pairs(options):
    roots = (json.loads(line)["prompt"] for line in (options.data / "oasst_en_100_tree.jsonl").read_text().splitlines())
    ranked = (
        (root, sorted((each for each in root["replies"] if "rank" in each), key=lambda each: each["rank"]))
        for root in roots
    )
    return [
        {"prompt": root["text"] + "\n", "chosen": replies[0]["text"], "rejected": replies[-1]["text"]}
        for root, replies in ranked
        if replies[1:]
    ][:8]


def _prompts(options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.encode((options.data / "wikitext2_test.txt").read_text()[1000:3000])
    return [{"prompt": tokenizer.decode(ids[start : start + 128])} for start in (0, 128)]


def _letters(completions, **_):
    return [text.count("e") / (len(text) + 1) + len(text) / 1e4 for text in completions]


def _our_dpo(options):
    """A run scores the reference only once, so each turn is the last step of a new run, with all of that scoring."""
    import time
    from unittest import mock

    import shardwise
    from shardwise.tasks.training.objectives.dpo import Dpo

    def work():
        spent = []

        def timed(*arguments, score=Dpo._score_reference):
            started = time.perf_counter()
            score(*arguments)
            spent.append(time.perf_counter() - started)

        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Dpo, "_score_reference", timed):
            job = _our_job(options, _pairs(options), folder) | {"max_length": _LENGTH, "max_steps": 2}
            lines = shardwise.train(**job, objective="dpo").metrics
        return Timed(spent[0] + lines[-1]["seconds"], None)

    return work


def _our_job(options, rows, folder):
    job = {"model": options.model, "device": options.device, "dtype": options.dtype, "data": rows, "output_dir": folder}
    return job | {"batch_size": len(rows), "learning_rate": _RATE, "save_steps": 0, "gradient_checkpointing": "off"}


def _our_grpo(options):
    import shardwise

    def steps(end_turn):
        with tempfile.TemporaryDirectory() as folder:
            job = _our_job(options, _prompts(options), folder) | _GRPO | {"max_steps": _ENDLESS}
            shardwise.train(**job, objective="grpo", reward_funcs=_letters, callbacks=[lambda _: end_turn(None)])

    return Stepping(steps)


def _with_trl(options, objective):
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    settings = {"max_steps": _ENDLESS, "learning_rate": _RATE, "gradient_checkpointing": False, "disable_dropout": True}
    settings |= {
        "use_cpu": options.device == "cpu",
        "bf16": options.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": "float32"},
    }
    settings |= {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": []}

    def steps(end_turn):
        class Turns(transformers.TrainerCallback):
            def on_log(self, *args, **kwargs):
                end_turn(None)

        with tempfile.TemporaryDirectory() as folder:
            data = datasets.Dataset.from_list((_pairs if objective == "dpo" else _prompts)(options))
            if objective == "dpo":
                config = trl.DPOConfig(folder, per_device_train_batch_size=8, max_length=_LENGTH, **settings)
                trainer = trl.DPOTrainer(options.model, args=config, train_dataset=data, callbacks=[Turns()])
            else:
                config = trl.GRPOConfig(folder, per_device_train_batch_size=16, **_GRPO, **settings)
                trainer = trl.GRPOTrainer(options.model, _letters, config, data, callbacks=[Turns()])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()

    return Stepping(steps)


def races(options, scratch):
    """The tests hold the losses to TRL's. Here the samples differ, so outputs are not compared."""
    titles = {"dpo": "8 Open-Assistant pairs", "grpo": "2 prompts of 128 tokens, with 8 completions of 64"}
    return {
        name: Race(
            f"{options.model}, one step on {titles[name]}",
            {"shardwise": partial(ours, options), "TRL": partial(_with_trl, options, name)},
            {"TRL": 3},
            agree=None,
        )
        for name, ours in (("dpo", _our_dpo), ("grpo", _our_grpo))
    }
