"""Each kind of work, by shardwise and by its peer. Each function warms up, and gives a `Measured`."""

import gc
import tempfile
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from unittest import mock

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwise
from shardwise.api import train as training
from shardwise.machine.devices import peak_memory
from shardwise.planning import demand
from shardwise.tasks.training.saving import Saver

_STEPS = 3


@dataclass
class Measured:
    rate: float
    """Tokens a second."""
    plan: object = None
    forecast_rate: float = 0
    peak: int = 0


def ids_of(setting, rows, length):
    return torch.randint(2, 258, (rows, setting.tokens(length)), generator=torch.Generator().manual_seed(0))


def fresh(device):
    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _seconds(device, work):
    started = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _profiling(setting):
    kinds = torch.profiler.ProfilerActivity
    return torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * (setting.device != "cpu")])


def _keep(setting, profiler, path):
    order = "self_cpu_time_total" if setting.device == "cpu" else "self_device_time_total"
    path.write_text(profiler.key_averages().table(sort_by=order, row_limit=40))


def _of_plan(setting, tokens, seconds, plan, forecast):
    return Measured(tokens / seconds, plan, tokens / forecast, peak_memory(setting.device))


def generating(setting, shape, profile, prompts, length, new, search, loading):
    lm, new = (
        shardwise.load(setting.checkpoint(shape), device=setting.device, dtype=setting.dtype, **loading),
        setting.tokens(new),
    )

    def call(seed, new):  # other prompts each time, or the lasting cache would spare their reading
        ids = (ids_of(setting, prompts, length) + seed).tolist()
        lm.generate(ids, min_new_tokens=new, max_new_tokens=new, speculate="off", **search)

    call(0, new)
    seconds = _seconds(setting.device, partial(call, 1, new))
    found = _of_plan(setting, prompts * new, seconds, lm.plan, lm.plan.seconds)
    with _profiling(setting) as profiler:
        call(2, 3)
    _keep(setting, profiler, profile)
    return found


def scoring(setting, shape, profile, rows, length):
    lm, ids = (
        shardwise.load(setting.checkpoint(shape), device=setting.device, dtype=setting.dtype),
        ids_of(setting, rows, length),
    )
    call = partial(lm.score, [(row[:1], row[1:]) for row in ids.tolist()])
    with _profiling(setting) as profiler:
        call()
    _keep(setting, profiler, profile)
    return _of_plan(setting, ids.numel(), _seconds(setting.device, call), lm.plan, lm.plan.seconds)


class _Enough(BaseException):
    """Ends a run before it saves anything."""


def tuning(setting, shape, profile, rows, length, options, steps=_STEPS):
    """The first step warms up under the profiler, and the last is timed."""
    ids, plans, lines, profiler = ids_of(setting, rows, length), [], [], _profiling(setting)

    def planned(*arguments, real=training.plan_training):
        plans.append((found := real(*arguments)).plan)
        profiler.start()
        return found

    def after(line):
        lines.append(line)
        if len(lines) == 1:
            profiler.stop()

    job = {
        "model": setting.checkpoint(shape),
        "data": [{"input_ids": row} for row in ids.tolist()],
        "batch_size": rows,
        "max_length": ids.shape[1],
    }
    job |= {"device": setting.device, "dtype": setting.dtype, "max_steps": steps, "save_steps": 0, "callbacks": [after]}
    with (
        tempfile.TemporaryDirectory(dir=setting.scratch) as folder,
        mock.patch.object(training, "plan_training", planned),
        mock.patch.object(Saver, "result", side_effect=_Enough),
        suppress(_Enough),
    ):
        shardwise.train(**job, **options, output_dir=folder)
    _keep(setting, profiler, profile)
    return _of_plan(
        setting, ids.numel(), lines[-1]["seconds"], plans[0], demand.seconds(plans[0].rates, *plans[0].demand.each_step)
    )


def _peer(setting, shape, dtype=None, **loading):
    loading = loading or {"device_map": setting.device}
    return transformers.AutoModelForCausalLM.from_pretrained(
        setting.checkpoint(shape), dtype=dtype or setting.dtype, **loading
    )


def _warm(setting, tokens, work):
    """Without cuDNN's attention, which plans again for each new length."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        work()
        return Measured(tokens / _seconds(setting.device, work))


def peer_generating(setting, shape, prompts, length, new, search, loading):
    """Accelerate offloads what does not fit in the same budget."""
    placing = {}
    if loading:
        sizes = {int(name.partition(":")[2]): size for name, size in loading.get("max_memory", {}).items()}
        placing = {"device_map": "auto", "max_memory": sizes | {"cpu": "1000GiB"}}
    model, ids, new = (
        _peer(setting, shape, **placing),
        ids_of(setting, prompts, length).to(setting.device),
        setting.tokens(new),
    )
    call = partial(
        model.generate, ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new, **search
    )
    return _warm(setting, prompts * new, call)


def peer_scoring(setting, shape, rows, length):
    model, ids = _peer(setting, shape), ids_of(setting, rows, length).to(setting.device)
    with torch.no_grad():
        return _warm(
            setting, ids.numel(), lambda: [model(part, labels=part, use_cache=False).loss for part in ids.split(2)]
        )


def peer_tuning(setting, shape, rows, length, options):
    """A plain loop, with PEFT for LoRA, in passes of half the step."""
    rank, ids = options.get("lora_rank"), ids_of(setting, rows, length).to(setting.device)
    model = _peer(setting, shape, None if rank else "float32").train()
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")) if rank else model
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, kind = torch.optim.AdamW(trained, 1e-5, fused=True), torch.device(setting.device).type

    def step():
        for part in ids.chunk(2):
            with torch.autocast(kind, getattr(torch, setting.dtype)) if kind != "cpu" else nullcontext():
                loss = model(part, labels=part, use_cache=False).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()

    return _warm(setting, ids.numel(), step)
