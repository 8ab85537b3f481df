"""Plans a training run: its memory, and the disk that offloading and saving take."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from shardwise.api.data import TrainingData
from shardwise.api.objectives import Helpers, Steps
from shardwise.api.opening import arithmetic_dtype
from shardwise.formats.checkpoint import checkpoints_in
from shardwise.machine.group import Group
from shardwise.model.spec import ModelSpec
from shardwise.options.training import TrainOptions
from shardwise.options.unused import note_unused
from shardwise.planning.beside import JointPlan
from shardwise.planning.disk import Saving, check_disk, with_saving
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit, Planner
from shardwise.planning.site import Site
from shardwise.planning.strategies import workload
from shardwise.planning.workloads.training import Training
from shardwise.runtime.assembly import assemble
from shardwise.runtime.examples import Preference, shared_length
from shardwise.runtime.root import Autocast, Root
from shardwise.tasks.training.run_folder import RunFolder
from shardwise.tasks.training.tuning import writes_model

logger = logging.getLogger(__name__)

_SAMPLED_STEPS = 32


def plan_training(
    spec: ModelSpec,
    data: TrainingData,
    options: TrainOptions,
    folder: RunFolder,
    steps: Steps,
    helpers: Helpers,
    group: Group,
    hardware: str | None,
) -> tuple[Root, Plan]:
    """The model without its weights, and the plan for it. A job with too little memory or disk is refused."""
    site = Site.of(spec, options, group, hardware=hardware)
    devices = site.survey().compute
    dtype = arithmetic_dtype(options, site)
    autocast = None if dtype == torch.float32 else Autocast(torch.device(devices[0]).type, dtype)
    root = assemble(spec, torch.float32, autocast=autocast)
    stores = [source.examples for source in (*data.mixture.sources, *data.held_out)]
    longest = max(each.longest_input for each in stores), max(each.longest_target for each in stores)
    work = workload(root, options, longest, min(options.batch_size, data.mixture.size), group)
    work = _with_lengths(work, data, options, root, steps, group)
    helpers.assemble(root, work)
    other = helpers.frozen
    frozen = Planner(other.spec, other.root, dtype, replace(site, stores=None)) if other else None
    try:
        joint = JointPlan(Planner(spec, root, dtype, site), work, group.local_size)
        helpers.plan(joint, frozen, longest[0])
        plan = joint.plan
    except DoesNotFit as refusal:
        if options.lora_rank or (group.size == 1 and options.strategy != "deepspeed"):
            raise
        remark = "With --processes 1 and without DeepSpeed, what does not fit in memory is kept on disk."
        raise DoesNotFit(f"{refusal}\n{remark}", refusal.plan, refusal.fixes) from None
    saving = _saving(spec, root, options, folder, steps)
    plan = with_saving(plan, saving)
    if not hardware:
        check_disk(plan, saving, saves_here=group.leads)
    group.barrier()  # no process takes its space before all have counted what is free
    if options.warmup_steps >= steps.total:
        logger.warning(
            "--warmup-steps %d lasts for all of the run's %d steps, so the learning rate never reaches %g. Lower it, "
            "or give --warmup-ratio instead.",
            *(options.warmup_steps, steps.total, options.learning_rate),
        )
    if not plan.disk.working_bytes:
        note_unused(options, ["offload_folder"], "on this plan, which offloads nothing to disk")
    return root, plan


def _with_lengths(
    work: Training, data: TrainingData, options: TrainOptions, root: Root, steps: Steps, group: Group
) -> Training:
    """With what the time depends on besides. Some of the steps to come stand for all."""
    left, encoder_decoder = range(steps.done, steps.total), root.structure.is_encoder_decoder
    batches = [
        [example for _, example in data.mixture.batch(step)] for step in left[:: len(left) // _SAMPLED_STEPS + 1]
    ]
    examples = [example for batch in batches for example in batch]
    if not examples:
        return replace(work, steps=0)
    if options.objective == "grpo":
        new = options.num_generations * options.max_completion_length
        read, targets = sum(len(each.input_ids) + new for each in examples), new * len(examples)
    else:
        read = sum(example.length(encoder_decoder) for example in examples) // (1 + encoder_decoder)
        read -= sum(
            shared_length(*(side.input_ids for side in each.sequences))
            for each in examples
            if isinstance(each, Preference) and root.fast.packing
        )
        targets = sum(example.targets(encoder_decoder) for example in examples)
    evaluations = len(
        [step for step in left if (step + 1) % (options.eval_steps or steps.total) == 0 or step + 1 == steps.total]
    )
    held_out = sum(source.examples.tokens for source in data.held_out) * (evaluations + options.eval_on_start)
    fill = read / len(batches) / group.size / work.tokens
    work = replace(work, from_start=True)
    return replace(work, steps=len(left), fill=fill, supervised=targets / read, evaluated=held_out // group.size)


def _saving(spec: ModelSpec, root: Root, options: TrainOptions, folder: RunFolder, steps: Steps) -> Saving:
    earlier = [path for step, path in checkpoints_in(folder.checkpoints).items() if step <= steps.done]
    options = replace(options, merge=writes_model(spec, options))
    if not folder.continues:
        return Saving(spec, root.structure, options, steps.done, steps.total, 0, _size(folder.own_entries))
    return Saving(spec, root.structure, options, steps.done, steps.total, len(earlier), _size(earlier))


def _size(folders: Iterable[Path]) -> int:
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file())
