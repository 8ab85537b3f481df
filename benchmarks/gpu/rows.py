"""The rows of the table, the most telling first, and how each is measured."""

import logging
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler

import torch

from benchmarks.gpu import packed, work
from shardwise.kernels.linear import linear
from shardwise.machine import rates

TOP_P = {"do_sample": True, "top_p": 0.9, "top_k": 0}
LORA = {"lora_rank": 16}
RECOMPUTED = {"gradient_checkpointing": "on"}


@dataclass(frozen=True)
class Row:
    shape: str
    ours: Callable
    peer: Callable | None
    target: str
    limit: Callable
    """From the plan and the measured limits to the most tokens a second."""


def _decoding(prompts, beams=1):
    def limit(plan, limits):
        size = 2 * (plan.active_parameters if prompts == 1 else plan.parameters)
        streamed = max(size - plan.memory_by_use[plan.first_device].get("weights", 0), 0) * (
            plan.strategy != "resident"
        )
        return prompts / max(
            size / limits["memory"], streamed / limits["link"], size * prompts * beams / limits["arithmetic"]
        )

    return limit


def _packed_decoding(setting, shape):
    """The host reads the experts that the card does not keep, while the card reads the rest."""

    def limit(plan, limits):
        dense, experts = packed.bytes_of_a_token(setting.config(shape), shape.partition("+")[2])
        absent = statistics.mean([1 - each.kept for each in plan.places.values() if each.experts] or [0])
        return 1 / max((dense + (1 - absent) * experts) / limits["memory"], absent * experts / limits["host"])

    return limit


def _multiplying(products):
    return lambda plan, limits: limits["arithmetic"] / (2 * products * plan.active_parameters)


def rows(setting):
    def generate(shape, target, prompts=1, length=128, new=64, search=None, loading=None):
        job = {"prompts": prompts, "length": length, "new": new, "search": search or {}, "loading": loading or {}}
        limit = _decoding(prompts, job["search"].get("num_beams", 1))
        return Row(shape, partial(work.generating, **job), partial(work.peer_generating, **job), target, limit)

    def tune(shape, target, options, peer=False, rows=8, length=1024, steps=3):
        job = {"rows": rows, "length": length, "options": options}
        limit = _multiplying(3 - ("lora_rank" in options) + ("gradient_checkpointing" in options))
        return Row(
            shape,
            partial(work.tuning, **job, steps=steps),
            partial(work.peer_tuning, **job) if peer else None,
            target,
            limit,
        )

    def decode(shape, target, loading=None):
        job = partial(work.generating, prompts=1, length=8, new=256, search={}, loading=loading or {})
        return Row(shape, job, None, target, _packed_decoding(setting, shape))

    def beside_wide(job):
        def peer(setting, _):
            return job(setting, "experts", setting.scratch / "peer.txt")

        return Row(
            "experts+Q4_K",
            job,
            peer,
            "0.5 times the same blocks in bfloat16",
            _multiplying(1 + (job.func is work.tuning)),
        )

    scored, large = {"rows": 16, "length": 2048}, {"rows": 32, "length": 2048, "steps": 2}
    return {
        "q4_k": decode("llama+Q4_K", "60% of the limit"),
        "awq": decode("llama+AWQ", "60% of the limit"),
        "experts-q4_k": decode("qwen+Q4_K", "150 on an RTX 4090"),
        "experts-mxfp4": decode("gpt-oss-20b+MXFP4", "170 on an RTX 4090"),
        "experts-on-host": decode("gpt-oss-120b+MXFP4", "80% of the limit", setting.within(4)),
        "experts-pass": beside_wide(partial(work.scoring, rows=1, length=512)),
        "experts-lora": beside_wide(partial(work.tuning, rows=1, length=512, options=LORA)),
        "greedy": generate("llama", "150 on an H100, 180 on an H200"),
        "lora": tune("llama", "14,000", LORA, peer=True),
        "streamed": generate("llama", "90% of the link", new=4, loading=setting.within(4)),
        "scoring": Row(
            "llama",
            partial(work.scoring, **scored),
            partial(work.peer_scoring, **scored),
            "1.2 times the peer",
            _multiplying(1),
        ),
        "top-p": generate("llama", "0.9 of greedy", search=TOP_P),
        "batch": generate("llama", "1,890", prompts=32),
        "batch-top-p": generate("llama", "0.9 of batch", prompts=32, search=TOP_P),
        "beams": generate("llama", "68", length=512, search={"num_beams": 4}),
        "lora-recomputed": tune("llama", "", LORA | RECOMPUTED),
        "lora-streamed": tune("llama", "0.85 of lora-recomputed", LORA | RECOMPUTED | setting.within(8)),
        "qlora": tune("llama", "0.8 of lora-recomputed", LORA | RECOMPUTED | {"load_in_4bit": True}),
        "full": tune("pythia", "1.1 times the peer", {}, peer=True),
        "experts": generate("experts", "93"),
        "experts-streamed": generate("experts", "6", new=4, loading=setting.within(4)),
        "gptj": generate("gptj", "the fast path"),
        "full-four-blocks": tune("gptj-short", "", RECOMPUTED, **large),
        "full-offloaded": tune(
            "gptj", "0.85 of full-four-blocks' share of the limit", RECOMPUTED | setting.within(16), **large
        ),
    }


def _limits(setting):
    """Measured for each row, because a card's speed can change during a run."""
    device, size = setting.device, 1 << (22 if setting.tiny else 30)
    square = torch.ones([128 if setting.tiny else 8192] * 2, dtype=getattr(torch, setting.dtype), device=device)
    numbers = torch.ones(size // 4, device=device)
    found = {
        "arithmetic": rates._per_second(2 * len(square) ** 3, lambda: linear(square, square)),
        "memory": rates._per_second(size, numbers.sum),
        "host": rates._per_second(size, torch.ones(size // 4).sum),
    }
    return found | {"link": found["memory"] if device == "cpu" else rates._link(device)}


def measure(setting, name, profiles, report):
    """`report` gets the cells so far, so that ours are kept if the peer fails."""
    row = rows(setting)[name]
    setting.checkpoint(row.shape)
    limits = _limits(setting)
    work.fresh(setting.device)
    logging.getLogger("shardwise").addHandler(noted := BufferingHandler(1000))
    ours = row.ours(setting, row.shape, profiles / f"{name}.txt")
    # A kernel that failed its check, or a graph that was given up, explains a slow row.
    warnings = {f"({each.getMessage()})": None for each in noted.buffer if "slower" in each.getMessage()}
    cells = {
        "Tokens/s": f"{ours.rate:,.1f}",
        "Forecast": f"{ours.forecast_rate:,.1f}",
        "Of limit": f"{ours.rate / row.limit(ours.plan, limits):.0%}",
        "Target": row.target,
        "Peak MiB": f"{ours.peak >> 20:,}",
        "Forecast MiB": f"{ours.plan.peak_bytes[setting.device] >> 20:,}",
        "Blocks": str(setting.config(row.shape).num_hidden_layers),
        "Note": " ".join([ours.plan.kind, *(note for note in ours.plan.notes if "architecture" in note), *warnings]),
    }
    report(cells)
    if row.peer:
        work.fresh(setting.device)
        peer = row.peer(setting, row.shape)
        report({"Peer": f"{peer.rate:,.1f}", "Times peer": f"{ours.rate / peer.rate:.2f}"})
