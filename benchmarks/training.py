"""Full fine-tuning beside TRL. Both train on the same token ids, with AdamW and dropout 0.1."""

import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.race import Race, Timed

STEPS = 2
"""Each run's first step makes the optimizer's state, and the rest are timed."""
LENGTH = 512


@dataclass(frozen=True)
class Job:
    model: str
    device: str
    data: Path
    chats: bool

    def rows(self):
        """One step's examples, so that every step of both contenders does the same work."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model)
        encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        if not self.chats:
            ids = encode((self.data / "tinyshakespeare.txt").read_text()[:20_000])
            return [
                {"input_ids": ids[at * LENGTH :][:LENGTH], "labels": ids[at * LENGTH :][:LENGTH]} for at in range(4)
            ]
        rows = []
        for line in islice((self.data / "oasst_en_100_tree.jsonl").open(), 8):
            root = json.loads(line)["prompt"]
            best = min(root["replies"], key=lambda reply: reply.get("rank", 99))
            prompt, reply = encode(root["text"]), [*encode(best["text"]), tokenizer.eos_token_id]
            rows.append({"input_ids": (prompt + reply)[:LENGTH], "labels": ([-100] * len(prompt) + reply)[:LENGTH]})
        return rows


def with_shardwise(job):
    import shardwise

    rows = job.rows()
    options = {"model": job.model, "data": rows, "device": job.device, "dtype": "float32", "batch_size": len(rows)}
    options |= {"max_steps": STEPS, "dropout": 0.1, "gradient_checkpointing": "off", "save_steps": 0}

    def work():
        with tempfile.TemporaryDirectory() as folder:
            lines = shardwise.train(**options, output_dir=folder).metrics
        return Timed(statistics.mean(line["seconds"] for line in lines[1:]), lines[0]["loss"])

    return work


def with_trl(job):
    import datasets
    import torch
    import transformers
    import trl

    from shardwise.model.edits import dropout_rates

    rows = job.rows()
    datasets.disable_progress_bars()
    rates = dict.fromkeys(dropout_rates(transformers.AutoConfig.from_pretrained(job.model)), 0.1)

    def work():
        ends = []

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                ends.append(time.perf_counter())

        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "per_device_train_batch_size": len(rows),
                "max_steps": STEPS,
                "learning_rate": 5e-5,
                "max_length": LENGTH,
            }
            settings |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": job.device == "cpu"}
            settings |= {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": []}
            model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, **rates)
            trainer = trl.SFTTrainer(
                model,
                trl.SFTConfig(folder, **settings),
                train_dataset=datasets.Dataset.from_list(rows),
                callbacks=[Clock()],
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return Timed((ends[-1] - ends[0]) / (STEPS - 1), trainer.state.log_history[0]["loss"])

    return work


def _same_loss(ours, theirs):
    return abs(ours - theirs) < 0.05 * theirs  # the dropout masks differ


def races(options, scratch):
    titles = {"train-text": "4 x 512 tokens of plain text", "train-chats": "8 Open-Assistant prompts and best replies"}
    found = {}
    for name, title in titles.items():
        job = Job(options.model, options.device, options.data, chats=name == "train-chats")
        contenders = {"shardwise": partial(with_shardwise, job), "TRL": partial(with_trl, job)}
        found[name] = Race(f"{options.model}, one step on {title}", contenders, _same_loss, warm_ups=0)
    return found
