"""`plan`: a forecast from a model's config alone, for this machine or another."""

import os
from dataclasses import replace
from typing import Any

import torch

from shardwise import hardware
from shardwise.api.data import length_limit
from shardwise.api.engines import workload
from shardwise.api.opening import Site, arithmetic_dtype
from shardwise.api.planning import DoesNotFit, Planner
from shardwise.checkpoint.folder import ModelFolder
from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.model.assembly import assemble
from shardwise.model.blueprint import from_model
from shardwise.model.lora import add_lora
from shardwise.model.quantising import quantised, refuse_full_training
from shardwise.model.resolving import resolve
from shardwise.model.root import Root
from shardwise.options.base import parse
from shardwise.options.planning import PlanOptions
from shardwise.options.quantisation import spelt_out
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workload import Generating, Scoring, Workload

_USUAL_LENGTH = 1024
_TOKENIZER_BYTES = 1024  # for each token in the vocabulary; a real run has one in memory


def plan(model: Any, **options: Any) -> Plan:
    """Plan a job without reading or downloading any weights. The options are those of `shardwise plan`.

    A job that does not fit raises ShardwiseError, whose `plan` is the nearest.
    """
    return forecast(model, parse(PlanOptions, spelt_out(options)))


def forecast(model: Any, options: PlanOptions) -> Plan:
    if isinstance(model, str | os.PathLike):
        blueprint, _ = resolve(
            ModelFolder(os.fspath(model), options.revision), options.trust_remote_code, weights=False
        )
    else:
        blueprint = from_model(model)
    blueprint, training = quantised(blueprint, options), options.task == "train"
    if training and not options.lora_rank:
        refuse_full_training(blueprint)
    if options.lora_rank and not training:
        raise ShardwiseError("--lora-rank applies only to training. Add --task train.")
    settings = TrainOptions(**options.for_training())
    if options.lora_rank:
        blueprint = add_lora(blueprint, replace(settings, lora_alpha=1), range(0), 0, "", None).blueprint
    elif training:
        blueprint = replace(blueprint, trained=blueprint.trainable())
    site = replace(Site.of(blueprint, options, Group(), always_trace=True), imagined=options.accelerators())
    devices = site.survey().compute
    dtype = (
        torch.bfloat16
        if site.imagined and options.dtype == "auto" and not options.bnb_4bit_compute_dtype
        else arithmetic_dtype(options, devices)
    )
    root = assemble(blueprint, torch.float32 if training else dtype)
    # Training is fastest with a process for each accelerator. One process can still split the model over them.
    counts = [options.processes] if options.processes else dict.fromkeys([len(devices) if training else 1, 1])
    refusals = []
    for count in counts:
        group = Group(size=count, local_size=count, launcher_bytes=hardware.resident_memory() * 2 // 3 * (count > 1))
        held = {hardware.HOST: _TOKENIZER_BYTES * root.anatomy.vocabulary}
        try:
            found = Planner(blueprint, root, dtype, replace(site, group=group)).plan(
                _work(root, options, settings, group), held=held
            )
            return replace(found, notes=found.notes + (f"Run it with --processes {count}.",) * (count > 1))
        except DoesNotFit as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _work(root: Root, options: PlanOptions, settings: TrainOptions, group: Group) -> Workload:
    length = length_limit(root.anatomy, options.max_length, _USUAL_LENGTH)
    if options.task == "generate":
        new_tokens = options.max_new_tokens or length // 2
        if new_tokens >= length:
            raise ShardwiseError(f"--max-new-tokens {new_tokens} leaves no prompt in --max-length {length}. Lower it.")
        prompt = length if root.anatomy.is_encoder_decoder else length - new_tokens
        return Generating(prompt, new_tokens, options.batch_size or 1, options.num_beams, options.batch_size)
    if options.task == "eval":
        return Scoring(length, length * (options.batch_size or 64), options.batch_size)
    return workload(root, settings, (length, length), settings.batch_size, group)
