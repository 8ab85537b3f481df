"""Runs full fine-tuning with each unit's state in chosen tiers, and compares it with the resident run."""

import itertools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.layouts.training.offloaded import OffloadedTrainer
from shardwise.planning.plan import Tiers
from shardwise.planning.workloads.training import Training
from shardwise.planning.workloads.training_costs import TrainingCosts
from tests.support import models, oracle

ADAMW = {
    "max_steps": 3,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "max_grad_norm": 0.1,
    "lr_scheduler_type": "constant",
    "dropout": 0.0,
    "save_steps": 0,
    "micro_batch_tokens": 45,
}


@contextmanager
def small_tiles(size=4096):
    """The tiny models' larger matrices then have several tiles, and a pass has several chunks of logits."""
    with (
        mock.patch("shardwise.weights.sources.TILE_BYTES", size),
        mock.patch("shardwise.runtime.layers.loss.chunk_tokens", lambda *_, **__: 16),
    ):
        yield


@contextmanager
def offloading(tiers, inputs_on=None):
    """Plans offload, and units take these tiers in turn. Fails unless the offloading trainer was then used."""
    real_step, steps = OffloadedTrainer._update, []

    def preferences(work, facts, footprint, _fixed, real=Training.preferences):
        ways = itertools.chain.from_iterable(real(work, facts, footprint, None))
        yield [way for way in ways if way.settings.offloading and way.settings.inputs_on == inputs_on]

    def with_stores(costs, places, room):
        units = [unit for unit in costs.facts.structure.units if any(each.offloadable for each in unit.weights)]
        chosen = zip(units, itertools.cycle(tiers))
        return places | {u.name: replace(places[u.name], stored=each[0], trained=Tiers(*each)) for u, each in chosen}

    with (
        mock.patch.object(Training, "preferences", preferences),
        mock.patch.object(TrainingCosts, "with_stores", with_stores),
        mock.patch.object(OffloadedTrainer, "_update", lambda *given: steps.append(real_step(*given))),
    ):
        yield
    assert steps


def tiers_for(layout, device):
    """In a mixed layout, each of the three is in each tier for some unit, and all three are on the device for one."""
    if layout != "mixed":
        return [(layout,) * 3]
    return [(device, "cpu", "disk"), ("disk", device, "cpu"), ("cpu", "disk", device), (device,) * 3]


def job_for(folder, **changes):
    examples = oracle.uneven_examples(models.reference(folder).config.is_encoder_decoder, (40, 9, 27))
    return {"model": folder, "data": examples, "dtype": "float32", **ADAMW, **changes}


def outcome(run):
    weights = models.reference(run.output_dir / "model").state_dict()
    return [{key: value for key, value in line.items() if key != "seconds"} for line in run.metrics], weights


def assert_same_outcome(found, expected, start, share=2e-3, rel=1e-4):
    """AdamW makes whole steps of the rounding noise in a gradient that should be zero, as a key bias's is.

    So a matrix's error is measured against how far it moved, and vectors are held to the size of the steps.
    """
    assert found[0] == [pytest.approx(line, rel=rel) for line in expected[0]]
    assert found[1].keys() == expected[1].keys()
    moved = 0
    for name, weight in expected[1].items():
        error, update = (found[1][name] - weight).float(), weight.float()
        if name in start and start[name].shape == weight.shape:
            update = update - start[name]
        if weight.ndim > 1:
            assert error.norm() <= share * update.norm(), name
            moved += bool(update.any())
        else:
            assert error.abs().median() <= share * max(update.abs().max(), 1e-3) or "k_proj" in name, name
    assert moved


def assert_equals_resident(job, scratch, device, tiers, inputs_on=None, **tolerances):
    resident = outcome(shardwise.train(**job, device="cpu", output_dir=scratch / "resident"))
    limit = job["max_grad_norm"]
    assert all(line["grad_norm"] > limit for line in resident[0] if "grad_norm" in line)  # clipping is active
    with small_tiles(), offloading(tiers, inputs_on):
        found = outcome(shardwise.train(**job, device=device, output_dir=scratch / "offloaded"))
    with torch.no_grad():
        assert_same_outcome(found, resident, models.reference(job["model"]).state_dict(), **tolerances)
