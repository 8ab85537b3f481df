"""Full fine-tuning beside TRL. Both train on the same token ids, with AdamW and dropout 0.1."""

import json
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

from benchmarks.cold import kept_cold, open_files, weight_files
from benchmarks.limits import training_work
from benchmarks.race import Race, Stepping, Timed, tenfold

_ENDLESS = 1000  # steps; the race ends long before
_RATE = 5e-6
LENGTH = 512


@dataclass(frozen=True)
class Job:
    model: str
    device: str
    data: Path
    chats: bool
    dtype: str = "float32"
    count: int = 4
    """Of the rows of plain text."""

    def options(self, rows):
        options = {"model": self.model, "data": rows, "device": self.device, "dtype": self.dtype, "dropout": 0.1}
        return options | {"learning_rate": _RATE, "gradient_checkpointing": "off", "save_steps": 0}

    def rows(self):
        """One step's examples, so that every step of both contenders does the same work."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model)
        encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        if not self.chats:
            ids = encode((self.data / "tinyshakespeare.txt").read_text()[: 5000 * self.count])
            return [
                {"input_ids": ids[at * LENGTH :][:LENGTH], "labels": ids[at * LENGTH :][:LENGTH]}
                for at in range(self.count)
            ]
        rows = []
        for line in islice((self.data / "oasst_en_100_tree.jsonl").open(), 8):
            root = json.loads(line)["prompt"]
            best = min(root["replies"], key=lambda reply: reply.get("rank", 99))
            prompt, reply = encode(root["text"]), [*encode(best["text"]), tokenizer.eos_token_id]
            rows.append({"input_ids": (prompt + reply)[:LENGTH], "labels": ([-100] * len(prompt) + reply)[:LENGTH]})
        return rows


def with_shardwise(job, **changes):
    import shardwise
    from shardwise.runtime.trainer import Trainer

    def steps(end_turn):
        step = Trainer.step

        def one_turn(trainer, examples, tokens, *others):
            logprobs, norm = step(trainer, examples, tokens, *others)
            end_turn(-sum(logprobs) / tokens)
            return logprobs, norm

        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Trainer, "step", one_turn):
            shardwise.train(**job.options(rows) | changes, batch_size=len(rows), max_steps=_ENDLESS, output_dir=folder)

    rows = job.rows()
    return Stepping(steps)


def with_trl(job):
    import datasets
    import torch
    import transformers
    import trl

    from shardwise.model.edits import dropout_rates

    rows = job.rows()
    datasets.disable_progress_bars()
    rates = dict.fromkeys(dropout_rates(transformers.AutoConfig.from_pretrained(job.model)), 0.1)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, **rates)
    settings = {"per_device_train_batch_size": len(rows), "max_steps": _ENDLESS, "max_length": LENGTH}
    settings |= {"learning_rate": _RATE, "gradient_checkpointing": False, "use_cpu": job.device == "cpu"}
    settings |= {"bf16": job.dtype == "bfloat16"}
    settings |= {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": []}

    def steps(end_turn):
        class Turns(transformers.TrainerCallback):
            def on_log(self, *args, logs, **kwargs):
                end_turn(logs["loss"])

        with tempfile.TemporaryDirectory() as folder:
            data = datasets.Dataset.from_list(rows)
            trainer = trl.SFTTrainer(model, trl.SFTConfig(folder, **settings), train_dataset=data, callbacks=[Turns()])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()

    return Stepping(steps)


def _same_loss(ours, theirs):
    return abs(ours - theirs) < 0.05 * theirs  # the dropout masks differ


def one_epoch(job, count):
    import shardwise

    rows = [{key: ids[:64] for key, ids in row.items()} for row in job.rows()] * (count // 4)

    def work():
        with tempfile.TemporaryDirectory() as folder:
            lines = shardwise.train(**job.options(rows), batch_size=4, output_dir=folder).metrics
        return Timed(sum(line["seconds"] for line in lines), None)

    return work


def races(options, scratch):
    text, chats = (Job(options.model, options.device, options.data, chats, options.dtype) for chats in (False, True))

    def race(job, title, target):
        contenders = {"shardwise": partial(with_shardwise, job), "TRL": partial(with_trl, job)}
        work = partial(training_work, job)
        return Race(f"{options.model}, one step on {title}", contenders, {"TRL": target}, work, _same_loss)

    large = replace(text, model=options.large_model, count=8)
    in_full = {"dropout": 0, "gradient_checkpointing": "on"}
    offloaded = partial(with_shardwise, large, **in_full, max_memory="cpu=1280MiB")
    beyond = Race(
        f"{large.model} in full, 8 x 512 tokens a step",
        {"shardwise in cpu=1280MiB": offloaded, "shardwise, resident": partial(with_shardwise, large, **in_full)},
        {"shardwise, resident": 0.8},
        agree=_same_loss,
    )
    return {
        "offload": beyond,
        "offload-cold": kept_cold(
            replace(beyond, contenders={"shardwise in cpu=1280MiB": offloaded}),
            open_files,
            partial(weight_files, large.model),
        ),
        "train-text": race(text, "4 x 512 tokens of plain text", 2),
        "train-chats": race(chats, "8 Open-Assistant prompts and best replies", 3),
        "growth-rows": tenfold(partial(one_epoch, text), 8, 80, "training rows of 64 tokens"),
    }
