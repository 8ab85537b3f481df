"""Sharded state is billed where the trainer puts it, and the shipped recipes fit the hardware that they name."""

import json
import re
from dataclasses import replace
from importlib.resources import files

import pytest
import torch

import shardwise
from benchmarks.plans import PUBLISHED
from shardwise.formats.folder import ModelFolder
from shardwise.machine.group import Group
from shardwise.model.resolve import resolve
from shardwise.options.recipes import read_recipe, shipped_recipes
from shardwise.options.training import TrainOptions
from shardwise.planning import activations
from shardwise.planning.planner import Planner
from shardwise.planning.site import Site
from shardwise.planning.strategies import workload
from shardwise.runtime.assembly import assemble


@pytest.fixture(scope="module")
def zero_plan(checkpoint, tmp_path_factory):
    """Plans for two GPUs, and gives the bytes by use on the host and on one GPU, and the model's bytes."""
    spec, _ = resolve(ModelFolder(str(checkpoint("neox"))), False, weights=False)
    spec, file = replace(spec, trained=spec.trainable()), tmp_path_factory.mktemp("zero") / "ds.json"
    root, group = assemble(spec, torch.float32), Group(size=2, local_size=2)

    def plan(**section):
        file.write_text(json.dumps({"zero_optimization": section}))
        options = TrainOptions(strategy="deepspeed", deepspeed=str(file), gradient_checkpointing="off")
        site = Site.of(spec, options, group, hardware="2x81GiB")
        uses = Planner(spec, root, torch.bfloat16, site).plan(workload(root, options, (16, 16), 2, group)).memory_by_use
        return uses["cpu"], uses["cuda:0"], 4 * root.structure.parameters

    return plan


CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    ("section", "on_host"),
    [
        ({}, set()),
        ({"offload_optimizer": CPU}, {"gradients", "optimizer"}),
        ({"offload_optimizer": {"device": "nvme"}}, {"gradients", "optimizer"}),
        ({"offload_param": CPU}, {"weights"}),
        ({"cpu_offload_param": True, "cpu_offload": True}, {"weights", "gradients", "optimizer"}),
    ],
)
def test_zero_3_is_billed_where_deepspeed_puts_each_part(zero_plan, section, on_host):
    host, gpu, size = zero_plan(stage=3, **section)
    for use, copies in {"weights": 1, "gradients": 1, "optimizer": 4}.items():
        assert host.get(use, 0) == copies * size * (use in on_host)
        assert (gpu.get(use, 0) >= copies * size // 2) == (use not in on_host)


@pytest.mark.parametrize("stage", [1, 2])
def test_an_offloaded_optimizer_below_stage_3_has_six_copies_on_the_host(zero_plan, stage):
    """Two moments, master weights, their gradient, summed gradients, and weights on their way back."""
    host, gpu, size = zero_plan(stage=stage, offload_optimizer=CPU)
    assert (host["optimizer"] + host.get("gradients", 0), host.get("weights", 0)) == (6 * size, 0)
    assert gpu["weights"] >= size


def test_the_buffers_that_deepspeed_pins_are_billed_in_powers_of_two(zero_plan):
    unpinned, _, size = zero_plan(stage=3, offload_optimizer=CPU)
    pinned, _, _ = zero_plan(stage=3, offload_optimizer=CPU, offload_param=CPU)
    # A rank's share is 91,904 bytes of matrices and 2,816 of vectors.
    assert pinned["buffers"] - unpinned["buffers"] + size == 2 * (2**17 + 2**12)


def test_buckets_are_billed_as_deepspeed_allocates_them(zero_plan):
    def billed(**section):
        return zero_plan(**section)[1]["communication"]

    size, small = zero_plan(stage=2)[2], billed(stage=2, reduce_bucket_size=2)
    assert billed(stage=2, reduce_bucket_size=5e8) - small == size - 8
    assert billed(stage=2, reduce_bucket_size=5e8, overlap_comm=True) - small == 2 * size - 8
    least = {"stage": 3, "prefetch_bucket_size": 0}
    assert billed(**least, param_persistence_threshold=1e9) - billed(**least, param_persistence_threshold=0) == size


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_fits_the_hardware_that_it_names(name, tmp_path, monkeypatch):
    recipe, text = read_recipe(name), (files("shardwise") / "recipes" / f"{name}.yaml").read_text()
    PUBLISHED[recipe["model"]].save_pretrained(tmp_path)
    if gpus := re.search(r"For one machine with (\d+) x (\d+) GiB", text):
        machine = {"hardware": f"{gpus[1]}x{gpus[2]}GiB", "max_memory": {"cpu": f"{8 * int(gpus[1])}GiB"}}
    else:
        machine = {"device": "cpu", "max_memory": {"cpu": re.search(r"a CPU with (\d+ GiB)", text)[1]}}
    kinds, trace = [], activations.trace
    monkeypatch.setattr(activations, "trace", lambda *args, **kwargs: kinds.append(args[3]) or trace(*args, **kwargs))
    job = {key: recipe[key] for key in ("batch_size", "max_length", "lora_rank", "strategy") if key in recipe}
    job |= {"lora_rank": 16} if "lora_init" in recipe else {}
    plan = shardwise.plan(tmp_path, task="train", processes=recipe.get("processes", 1), **machine, **job)
    assert (plan.fits, plan.traced, kinds) == (True, True, ["cuda" if gpus else "cpu"])
    assert plan.strategy == recipe.get("strategy", "resident") and "offload" not in plan.kind
