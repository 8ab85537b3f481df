"""`plan`: a forecast from a model's config alone, for this machine or another."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shardwise.api.opening import arithmetic_dtype
from shardwise.errors import ShardwiseError
from shardwise.files.folder import ModelFolder
from shardwise.group import Group
from shardwise.machine.devices import HOST
from shardwise.machine.host import resident_memory
from shardwise.machine.process import process_settings
from shardwise.machine.random_state import random_state_kept
from shardwise.model.lora import add_lora
from shardwise.model.quantise import quantised, refuse_full_training
from shardwise.model.resolve import resolve
from shardwise.model.spec import from_model
from shardwise.model.structure import length_limit
from shardwise.options.base import parse
from shardwise.options.planning import PlanOptions
from shardwise.options.quantisation import spelt_out
from shardwise.options.training import TrainOptions
from shardwise.options.unused import check_loading, check_plan
from shardwise.planning.costs import FLOAT
from shardwise.planning.disk import Saving, check_disk, with_saving
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit, Planner
from shardwise.planning.site import Site
from shardwise.planning.strategies import workload
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.scoring import Scoring
from shardwise.planning.workloads.speculating import Speculating
from shardwise.runtime.assembly import assemble
from shardwise.runtime.root import Root

_USUAL_LENGTH = 1024
_TOKENIZER_BYTES = 1024  # for each token in the vocabulary; a real run has one in memory


def plan(model: Any, **options: Any) -> Plan:
    """Plan a job without reading or downloading any weights. The options are those of `shardwise plan`.

    A job that does not fit raises ShardwiseError, whose `plan` is the nearest.
    """
    return forecast(model, parse(PlanOptions, spelt_out(options)))


@process_settings()
@random_state_kept()
def forecast(model: Any, options: PlanOptions) -> Plan:
    check_loading(options, model)
    check_plan(options)
    if isinstance(model, str | os.PathLike):
        folder = ModelFolder(os.fspath(model), options.revision)
        spec, _ = resolve(folder, options.trust_remote_code, weights=False, gguf_file=options.gguf_file)
    else:
        spec = from_model(model)
    spec, training = quantised(spec, options), options.task == "train"
    if training and not options.lora_rank:
        refuse_full_training(spec)
    if options.lora_rank and not training:
        raise ShardwiseError("--lora-rank applies only to training. Add --task train.")
    settings = TrainOptions(**options.for_training() if training else {})
    if options.lora_rank:
        spec = add_lora(spec, replace(settings, lora_alpha=1), range(0), 0, "", None).spec
    elif training:
        spec = replace(spec, trained=spec.trainable())
    site = Site.of(spec, options, Group(), always_trace=True, hardware=options.hardware)
    devices, dtype = site.survey().compute, arithmetic_dtype(options, site)
    root = assemble(spec, torch.float32 if training else dtype)
    # Training is usually fastest with a process for each accelerator. One process can also split the model over them.
    counts = [options.processes] if options.processes else dict.fromkeys([len(devices) if training else 1, 1])
    refusals, plans = [], dict[int, Plan]()
    for count in counts:
        group = Group(size=count, local_size=count, launcher_bytes=resident_memory() * 2 // 3 * (count > 1))
        held = {HOST: _TOKENIZER_BYTES * root.structure.vocabulary}
        try:
            plans[count] = Planner(spec, root, dtype, replace(site, group=group)).plan(
                _work(root, options, settings, group), held=held
            )
        except DoesNotFit as refusal:
            refusals.append(refusal)
    if not plans:
        raise refusals[0]
    count = min(plans, key=lambda count: plans[count].seconds or 0) if len(plans) > 1 else next(iter(plans))
    notes = (f"Run it with --processes {count}.",) * (count > 1 or len(plans) > 1)
    return _with_disk(replace(plans[count], notes=plans[count].notes + notes), options, settings, count)


def _with_disk(plan: Plan, options: PlanOptions, settings: TrainOptions, processes: int) -> Plan:
    """Checkpoints are counted as for a long run with the default options. Only the working file must fit here."""
    folder = Path(options.offload_folder or Path.cwd()).expanduser()
    if plan.settings.offloading or plan.disk.working_bytes:
        kept = settings.save_total_limit
        plan = with_saving(plan, Saving(kept + 1, kept, FLOAT * plan.parameters))
    if not options.hardware:
        check_disk(plan, folder, None, processes)
    return plan


def _work(root: Root, options: PlanOptions, settings: TrainOptions, group: Group) -> Workload:
    length = length_limit(root.structure, options.max_length, _USUAL_LENGTH)
    if options.task == "generate":
        new_tokens = options.max_new_tokens or length // 2
        if new_tokens >= length:
            raise ShardwiseError(f"--max-new-tokens {new_tokens} leaves no prompt in --max-length {length}. Lower it.")
        prompt = length if root.structure.is_encoder_decoder else length - new_tokens
        rows = max(options.num_beams, options.num_return_sequences)
        return Speculating(
            prompt, new_tokens, options.batch_size or 1, rows, options.batch_size, beams=options.num_beams > 1
        )
    if options.task == "eval":
        return Scoring(length, length * (options.batch_size or 64), options.batch_size)
    return workload(root, settings, (length, length), settings.batch_size, group)
