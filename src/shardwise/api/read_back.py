"""Scores a saved model during training, in the memory that the training passes have just given up."""

from dataclasses import replace
from functools import partial

import torch

from shardwise.api.train_setup import TrainingSetup
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.allocator import tune_allocator
from shardwise.model.spec import ModelSpec
from shardwise.planning.plan import DISK, Place, Plan, RunSettings
from shardwise.runtime.examples import Example
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.root import FastPaths, Root
from shardwise.tasks.training.saved_check import ROUNDED_TOLERANCE, SavedCheck, short_example
from shardwise.weights.derived import PlusProduct


def saved_check(setup: TrainingSetup, root: Root, plan: Plan, *, rounded: bool) -> SavedCheck:
    """`root` is the model in training, laid out by `plan`. A trainer may see its weights only `rounded`."""
    example = short_example(setup.data.mixture.batch(0)[0][1].sequences[0], root.structure.is_encoder_decoder)
    loss = partial(_streamed_loss, example, root.fast, plan)
    base = _sharing_quantised(setup.opened.spec, root)
    check = SavedCheck(
        example, loss, base, setup.options.trust_remote_code, partial(_has_same_adapter, base, root, plan)
    )
    return replace(check, tolerance=ROUNDED_TOLERANCE) if rounded else check


def _has_same_adapter(base: ModelSpec, root: Root, plan: Plan, saved: ModelSpec) -> bool:
    """Compares what `saved` adds to the base with the LoRA layers in training, to spare a pass over the disk.

    It returns False if anything else is trained or differs from the base. The loss then decides.
    """
    if plan.settings.sharding.stage or DISK not in plan.device_map.values():
        return False
    trained = {name: weight for name, weight in root.model.named_parameters() if weight.requires_grad}
    for name, source in saved.sources.items():
        if source is base.sources.get(name):
            continue
        layer = name.removesuffix(".weight")
        down, up = (trained.pop(f"{layer}.lora_{half}.default.weight", None) for half in "AB")
        if down is None or up is None or not isinstance(source, PlusProduct):
            return False
        adapted = root.model.get_submodule(layer)
        left, right = (source.right.T, source.left.T) if adapted.fan_in_fan_out else (source.left, source.right)
        if not (left.equal(up.cpu() * adapted.scaling["default"]) and right.equal(down.cpu())):
            return False
    return not trained


def _sharing_quantised(base: ModelSpec, root: Root) -> ModelSpec:
    """Gives the base the quantised matrices that training holds, as quantising again would take as long as loading."""
    held = {
        name.replace(".base_layer.", "."): weight.source
        for name, weight in root.model.named_parameters()
        if isinstance(weight, LazyWeight) and weight.source.packed_bytes
    }
    return replace(base, sources={**base.sources, **held})


def _streamed_loss(example: Example, fast: FastPaths, training: Plan, spec: ModelSpec) -> float:
    tune_allocator(release_freed=True)
    model = LoadedModel(spec, torch.float32, fast)
    structure = model.root.structure
    places: dict[str, Place] = {}
    for unit in structure.units:  # each on the device that has room for it, and may hold its quantised matrices
        device = training.places[unit.name].computes if unit.name in training.places else training.first_device
        places |= dict.fromkeys(unit.modules, Place(device if unit.loose else DISK, device))
    plan = replace(training, places=places, settings=RunSettings(training.settings.limit))
    try:
        with model.temporarily(plan) as runner, torch.no_grad():
            scores = runner.score([example])
    finally:
        tune_allocator(release_freed=training.release_freed, training=True)
    return -float(scores.logprobs[0]) / example.targets(structure.is_encoder_decoder)
