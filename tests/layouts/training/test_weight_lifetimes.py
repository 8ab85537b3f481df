"""With a GPU's capabilities and in bfloat16, no copy of a block's weight is kept from forward to backward."""

import json
import weakref
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwise
from shardwise.kernels.library import variant
from shardwise.machine.capabilities import GPU, TABLE
from shardwise.planning import strategies
from shardwise.planning.plan import FSDP_OFFLOADED
from shardwise.planning.workloads import training
from shardwise.runtime import runner
from tests.layouts.training.test_distributed import assert_same_run, uneven_job
from tests.support import models, oracle

pytestmark = pytest.mark.steps_only

STOCK_ZERO_3 = {"stage": 3, "stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9}


@contextmanager
def like_a_gpu():
    """Gives the CPU a GPU's row of the table, less what needs the hardware, and turns the C kernels off."""
    absent = dict.fromkeys(("streams", "graphs", "selectable", "bitsandbytes", "bfloat16", "capped"), False)
    absent |= {"step_attention": False, "packed_products": False}
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(TABLE, "cpu", replace(TABLE[GPU], **absent, varlen_attention=False, collectives=None))
            patch.setenv("SHARDWISE_KERNELS", "off")
            variant.cache_clear()
            yield patch
    finally:
        variant.cache_clear()


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()


class Allocations(TorchDispatchMode):
    """Remembers the storages that operations allocate, without keeping them alive."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given, made = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter)}
            for tree in ((args, kwargs), result)
        )
        self.storages |= made - given
        return result

    def holding(self, matrices, dtype):
        """The names of the matrices of which a whole copy in this dtype is alive."""
        alive = [as_bytes(storage) for storage in self.storages if storage.nbytes()]
        wanted = {name: as_bytes(matrix.to(dtype, copy=True).untyped_storage()) for name, matrix in matrices.items()}
        return {f"{name} in {dtype}" for name, data in wanted.items() if any(data in each for each in alive)}


def copies_after_each_forward(matrices, **job):
    allocations, found = Allocations(), []

    def score_examples(*args, real=runner.score_examples, **kwargs):
        if not torch.is_grad_enabled():
            return real(*args, **kwargs)
        with allocations:
            scores = real(*args, **kwargs)
        # Autocast has not yet cleared its cache. FSDP2 casts nothing, and frees its last gather only after this.
        found.append(allocations.holding(matrices, torch.bfloat16) if "deepspeed" in job else set())
        return scores

    def score(*args, real=runner.Runner.score):
        scores = real(*args)
        if torch.is_grad_enabled():
            found[-1] |= allocations.holding(matrices, torch.float32 if "deepspeed" in job else torch.bfloat16)
        return scores

    with like_a_gpu() as patch:
        patch.setattr(runner, "score_examples", score_examples)
        patch.setattr(runner.Runner, "score", score)
        shardwise.train(**job)
    return found


def block_matrices(folder):
    """Each expert counts as a matrix of its own."""
    return {
        f"{name}[{index}]": matrix.detach().clone()
        for name, weight in models.reference(folder).named_parameters()
        if weight.ndim > 1 and (".h." in name or ".layers." in name) and weight.numel() > 500
        for index, matrix in enumerate(weight.flatten(0, -3) if weight.ndim > 2 else [weight])
    }


@pytest.fixture
def copies_alive(two, tmp_path):
    def run(family, zero=None, lora_rank=0, blocks=2):
        folder = models.save(models.build(family, num_hidden_layers=blocks), tmp_path / "base")
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        job = {"deepspeed": tmp_path / "ds.json"} if zero else {"strategy": "fsdp"}
        # DeepSpeed keeps and prefetches weights only once it has seen a step.
        job |= oracle.SGD | {"learning_rate": 0, "max_steps": 2, "save_steps": 0, "merge": not lora_rank}
        job |= {"dtype": "bfloat16", "gradient_checkpointing": "off", "lora_rank": lora_rank, "device": "cpu"}
        job |= {"model": folder, "data": oracle.uneven_examples(False, (9, 7))}
        matrices = block_matrices(folder)
        assert len(matrices) >= 4 * blocks
        return two(copies_after_each_forward, matrices=matrices, output_dir=tmp_path / "run", **job)

    return run


@pytest.mark.parametrize("trainer", ["fsdp", "zero3"])
@pytest.mark.parametrize(("family", "lora_rank"), [("gpt2", 0), ("mixtral", 0), ("falcon-alibi", 2)])
@pytest.mark.covering
def test_no_gathered_or_cast_weight_is_alive_at_the_end_of_forward(copies_alive, trainer, family, lora_rank):
    without_prefetch = STOCK_ZERO_3 | {"stage3_prefetch_bucket_size": 0}
    assert copies_alive(family, without_prefetch if trainer == "zero3" else None, lora_rank) == [set(), set()]


def test_a_stock_zero_3_file_prefetches_only_the_blocks_where_backward_begins(copies_alive):
    first, second = copies_alive("neox", STOCK_ZERO_3, blocks=4)
    assert first == set() != second
    assert all(name.startswith(("gpt_neox.layers.3.", "gpt_neox.layers.2.")) and "float32" in name for name in second)


@pytest.mark.parametrize(("family", "lora_rank"), [("gptj", 0), ("gptj", 16)])
def test_the_forecast_covers_what_blocks_keep_for_backward(tmp_path, family, lora_rank):
    folder = models.save(models.build(family, hidden_size=128, num_hidden_layers=2), tmp_path / "base")
    allocations, kept, billed = Allocations(), [], {}

    def score_examples(*args, real=runner.score_examples, **kwargs):
        with allocations:
            scores = real(*args, **kwargs)
        kept.append(sum(storage.nbytes() for storage in allocations.storages))
        return scores

    def saved(costs, unit, real=training.TrainingCosts._saved):
        return billed.setdefault(unit.name, real(costs, unit))

    job = {"data": oracle.uneven_examples(False, (96,)), "max_steps": 1, "save_steps": 0, "device": "cpu"}
    job |= {"dtype": "bfloat16", "gradient_checkpointing": "off", "lora_rank": lora_rank}
    with like_a_gpu() as patch:
        patch.setattr(runner, "score_examples", score_examples)
        patch.setattr(training.TrainingCosts, "_saved", saved)
        shardwise.train(model=folder, **job, output_dir=tmp_path / "run")
    head_gradient = 0 if lora_rank else 4 * 128 * models.VOCABULARY  # the loss makes it during forward
    assert 0.7 < (kept[0] - head_gradient) / sum(billed.values()) <= 1


def trained_like_a_gpu(offload=False, **job):
    with like_a_gpu() as patch:
        if offload:  # the plan never offloads from the host to itself
            patch.setattr(strategies, "shardings", lambda *_: (FSDP_OFFLOADED,))
            patch.setattr(training, "FSDP_OFFLOADED", None)
            patch.setattr(torch.Tensor, "pin_memory", None)  # so that pinning fails on any machine
        return shardwise.train(**job)


@pytest.mark.parametrize(("family", "trainer"), [("mixtral", "zero3"), ("falcon-alibi", "offloaded fsdp")])
def test_recomputed_layers_give_one_processs_result_and_nothing_is_pinned(two, tmp_path, family, trainer):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": STOCK_ZERO_3}))
    folder = models.save(models.build(family, num_hidden_layers=2), tmp_path / "base")
    job = uneven_job(lambda _: folder, family) | {"max_steps": 2, "eval_data": [], "eval_steps": None}
    job |= {"gradient_checkpointing": "off"}
    many = {"deepspeed": tmp_path / "ds.json"} if trainer == "zero3" else {"offload": True}
    found = two(trained_like_a_gpu, **job, **many, output_dir=tmp_path / "many")
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "one"))
