"""Plans a training run: its memory, and the disk that offloading and saving take."""

import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from shardwise.api.data import TrainingData
from shardwise.api.opening import arithmetic_dtype
from shardwise.api.train_setup import TrainingSetup
from shardwise.errors import ShardwiseError
from shardwise.formats.checkpoint import checkpoints_in
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.group import Group
from shardwise.model.spec import ModelSpec
from shardwise.options.training import TrainOptions
from shardwise.options.unused import note_unused
from shardwise.planning.beside import JointPlan
from shardwise.planning.disk import Saving, check_disk, with_saving
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit
from shardwise.planning.site import Site
from shardwise.planning.strategies import workload
from shardwise.planning.workloads.training import Training
from shardwise.runtime.examples import Preference, shared_length
from shardwise.runtime.root import Autocast, Root
from shardwise.runtime.runner import Runner
from shardwise.tasks.training.run_folder import RunFolder
from shardwise.tasks.training.tuning import writes_model

logger = logging.getLogger(__name__)

_SAMPLED_STEPS = 32


@dataclass(frozen=True)
class PlannedRun:
    plan: Plan
    """This plan also counts any teacher, reference or sampling."""
    sampling: Plan | None
    frozen: tuple[LoadedModel, Plan] | None

    def hold_frozen(self) -> AbstractContextManager[Runner]:
        assert self.frozen is not None, "a frozen model is planned for an objective that needs one"
        model, plan = self.frozen
        return model.temporarily(plan)


def model_to_train(spec: ModelSpec, site: Site) -> LoadedModel:
    """Trained weights are float32, and narrower arithmetic is mixed precision."""
    dtype, device = arithmetic_dtype(site), torch.device(site.survey().compute[0])
    return LoadedModel(spec, torch.float32, autocast=None if dtype == torch.float32 else Autocast(device.type, dtype))


def plan_together(
    model: LoadedModel,
    frozen: ModelSpec | None,
    site: Site,
    work: Training,
    options: TrainOptions,
    longest_input: int,
    steps_in_epoch: int,
    tokenizer_bytes: int = 0,
    questions: int = 0,
) -> PlannedRun:
    """Plans training with its teacher, reference or sampling, both for a run and for `shardwise plan`."""
    other = _frozen_beside(model, frozen, work.length, options) if frozen else None
    planner = other.new_planner(replace(site, stores=None)) if other else None
    joint = JointPlan(model.new_planner(site), work, site.group.local_size, tokenizer_bytes)
    joint.add_objective(options, planner, longest_input, min(work.steps, steps_in_epoch), questions)
    return PlannedRun(joint.plan, joint.sampling, (other, joint.frozen) if other and joint.frozen else None)


def _frozen_beside(student: LoadedModel, spec: ModelSpec, length: int, options: TrainOptions) -> LoadedModel:
    """Builds a teacher or reference in the student's precision, for sequences of this `length`. No weight is read."""
    model = LoadedModel(replace(spec, trained=frozenset()), torch.float32, autocast=student.root.autocast)
    structure = model.root.structure
    if structure.is_encoder_decoder != student.root.structure.is_encoder_decoder:
        raise ShardwiseError(f"Only one of {spec.name} and the model has an encoder. Give two of the same kind.")
    if structure.context is not None and structure.context < length:
        raise ShardwiseError(
            f"The context of {spec.name} holds {structure.context} tokens, and an example has {length}. "
            "Lower --max-length."
        )
    if options.needs.frozen == "teacher" and not model.root.fast.head:
        raise ShardwiseError(
            f"The logits of {spec.name} do not come from one linear layer, so they cannot be made a chunk at a time.\n"
            "Choose another --teacher-model."
        )
    return model


def plan_training(model: LoadedModel, site: Site, setup: TrainingSetup, steps: range) -> PlannedRun:
    """Plans the `steps` that are left. A job with too little memory or disk is refused."""
    root, group, data, options = model.root, site.group, setup.data, setup.options
    stores = [source.examples for source in (*data.mixture.sources, *data.held_out, *data.questions)]
    longest = max(each.longest_input for each in stores), max(each.longest_target for each in stores)
    work = workload(root, options, longest, min(options.batch_size, data.mixture.size), group)
    work = _with_lengths(work, data, options, root, steps, group)
    epoch, asked = data.mixture.steps_in_epoch, -(-sum(len(each.examples) for each in data.questions) // group.size)
    try:
        planned = plan_together(model, setup.frozen, site, work, options, longest[0], epoch, questions=asked)
    except DoesNotFit as refusal:
        if options.lora_rank or (group.size == 1 and options.strategy != "deepspeed"):
            raise
        remark = "With --processes 1 and without DeepSpeed, what does not fit in memory is kept on disk."
        raise DoesNotFit(f"{refusal}\n{remark}", refusal.plan, refusal.fixes) from None
    saving = _saving(model.spec, root, options, setup.folder, steps)
    plan = with_saving(planned.plan, saving)
    if not site.cards:
        check_disk(plan, saving, saves_here=group.leads)
    group.barrier()  # no process takes its space before all have counted what is free
    if options.warmup_steps >= steps.stop:
        logger.warning(
            "--warmup-steps %d lasts for all of the run's %d steps, so the learning rate never reaches %g. Lower it, "
            "or give --warmup-ratio instead.",
            *(options.warmup_steps, steps.stop, options.learning_rate),
        )
    if not plan.disk.working_bytes:
        note_unused(options, ["offload_folder"], "on this plan, which offloads nothing to disk")
    return replace(planned, plan=plan)


def _with_lengths(
    work: Training, data: TrainingData, options: TrainOptions, root: Root, left: range, group: Group
) -> Training:
    """Estimates the mean lengths, on which the time depends, from a sample of the batches that are `left`."""
    encoder_decoder = root.structure.is_encoder_decoder
    sampled = left[:: len(left) // _SAMPLED_STEPS + 1]
    examples = [example for step in sampled for _, example in data.mixture.batch(step)]
    if not examples:
        return replace(work, steps=0)
    if options.samples:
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
    every = options.eval_steps or left.stop
    evaluations = sum((step + 1) % every == 0 or step + 1 == left.stop for step in left)
    held_out = sum(source.examples.tokens for source in data.held_out) * (evaluations + options.eval_on_start)
    fill = read / len(sampled) / group.size / work.tokens
    work = replace(work, from_start=True)
    return replace(work, steps=len(left), fill=fill, supervised=targets / read, evaluated=held_out // group.size)


def _saving(spec: ModelSpec, root: Root, options: TrainOptions, folder: RunFolder, steps: range) -> Saving:
    found = checkpoints_in(folder.checkpoints) if folder.continues else {}
    earlier = [path for step, path in found.items() if step <= steps.start]
    replaced = earlier if folder.continues else folder.own_entries
    size = sum(file.stat().st_size for each in replaced for file in each.rglob("*") if file.is_file())
    options = replace(options, merge=writes_model(spec, options))
    return Saving(spec, root.structure, options, steps.start, steps.stop, len(earlier), size)
