"""An accelerator's budget is for what its allocator reserves. The simulated one can cache as torch's does."""

import random
from contextlib import ExitStack
from unittest import TestCase, mock

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.machine.capabilities import is_out_of_memory
from shardwise.model import structure
from shardwise.runtime.layers import divided_experts
from shardwise.sizes import MIB
from shardwise.weights import experts, sources
from tests.support import gguf_files, mixtures, models, oracle
from tests.support.forecasts import offered_budgets
from tests.support.simulated import graphs, memory, streams
from tests.support.simulated.memory import MEMORIES, TOTAL, Allocation

pytestmark = pytest.mark.steps_only
SHRINK = 1024


def reserved_in_turn():
    found, held = [], {}
    with memory.caching(), memory.limited({"sim:2": 62 * MIB}):
        before = MEMORIES[2].reserved

        def step(name, mebibytes=None):
            held[name] = mebibytes and Allocation(2, int(mebibytes * MIB))
            found.append((MEMORIES[2].reserved - before) // MIB)

        step("small", 0.1), step("first", 8), step("second", 8), step("third", 8), step("large", 11)
        step("first"), step("third"), step("large"), step("best fit", 7), step("after the cache is emptied", 39)
        with pytest.raises(torch.OutOfMemoryError):  # 4 MiB are free after the second, and 1 MiB before it.
            step("too large for a hole", 5)
        step("second"), step("joined", 12)
    return found


def test_segments_are_split_joined_kept_and_given_back_as_by_torch(simulator):
    assert simulator(reserved_in_turn) == [2, 22, 22, 42, 42, 42, 42, 42, 42, 62, 62, 62]


def reserved_for_a_graph():
    with memory.caching(), memory.limited({}):
        before, graph = MEMORIES[2].reserved, graphs.Graph()
        with streams.using(streams.Stream("sim:2")):
            graph.capture_begin()
            Allocation(2, 12 * MIB)
            graph.capture_end()
        memory.empty_caches()
        kept = MEMORIES[2].reserved - before
        del graph
        memory.empty_caches()
        return kept, MEMORIES[2].reserved - before


def test_a_graphs_memory_stays_reserved_while_it_lives(simulator):
    assert simulator(reserved_for_a_graph) == (12 * MIB, 0)


def at_scale():
    """A KiB then stands for a MiB, in the allocator, in a plan's allowances and in our own sizes."""
    stack = ExitStack()
    stack.enter_context(memory.caching(SHRINK))
    tiles, slabs = [(sources, "TILE_BYTES"), (structure, "TILE_BYTES")], (experts, divided_experts)
    for module, name in (*tiles, *((each, "SLAB_BYTES") for each in slabs)):
        stack.callback(vars(module).update, {name: vars(module)[name]})
        vars(module)[name] //= SHRINK
    return stack


def share_of_the_budget_used(folder, scratch, budgets, task, seed):
    """Running out of memory would be noted. A job that is refused runs in the smallest budgets that are offered."""
    chance, model = random.Random(seed), models.reference(folder)
    lengths = [chance.randint(4, 80) for _ in range(3)]
    try:
        with at_scale(), memory.limited({}) as peaks, TestCase().assertNoLogs("shardwise", "WARNING"):
            if task == "generate":
                lm = shardwise.load(folder, max_memory=budgets)
                oracle.assert_generates_alike(lm, model, ["a" * each for each in lengths], max_new_tokens=4)
                oracle.assert_scores_alike(lm, model)
            else:
                job = oracle.SGD | {"lora_rank": 4 * (task == "lora"), "save_steps": 0, "max_memory": budgets}
                shardwise.train(model=folder, data=oracle.uneven_examples(False, lengths), output_dir=scratch, **job)
    except ShardwiseError as error:
        return share_of_the_budget_used(folder, scratch, offered_budgets(error), task, seed)
    return max(peak / budgets[device] for device, peak in peaks().items())


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(24)])
def test_budgets_hold_without_running_out(simulator, checkpoint, tmp_path, seed):
    chance = random.Random(seed)
    family = chance.choice(["llama", "gpt2", "neox", None])
    folder = checkpoint(family) if family else mixtures.folder("qwen3_moe")
    budgets = {f"sim:{at}": chance.randrange(300_000, 1_200_000) for at in range(chance.choice([1, 1, 2]))}
    task = ["generate", "lora", "generate", "full"][seed % 4]
    assert 0.2 < simulator(share_of_the_budget_used, folder, tmp_path, budgets, task, seed) <= 1


def reserved_for_packed_experts(file, slab):
    with at_scale(), mock.patch.object(experts, "SLAB_BYTES", slab), memory.limited({}) as peaks:
        plan = shardwise.load(file, device="sim:2").plan
    return peaks()["sim:2"] / plan.memory_by_use["sim:2"]["weights"]


@pytest.mark.parametrize(("slab", "is_wasteful"), [(32 << 10, False), pytest.param(0, True, marks=pytest.mark.slow)])
def test_many_small_experts_do_not_waste_their_segments(simulator, tmp_path, slab, is_wasteful):
    """Each matrix has 768 bytes, so apart they would leave a quarter of each small segment unused."""
    _, *contents = gguf_files.contents("qwen3moe", "Q5_1", hidden_size=32, intermediate_size=32, num_local_experts=128)
    share = simulator(reserved_for_packed_experts, gguf_files.write(tmp_path / "model.gguf", *contents), slab)
    assert (share > 1.2) == is_wasteful, share


def limits_around_calls(folder, scratch):
    """The caller has a tensor and a limit of its own, and a callback of its takes more than the budget."""
    theirs, device, seen = torch.empty(MIB, dtype=torch.uint8, device="sim:2"), MEMORIES[2], []
    options = {"max_memory": {"sim:2": 2 * MIB}}

    def watch(*given):
        seen.append(device.fraction * TOTAL - before)
        with pytest.raises(torch.OutOfMemoryError):
            theirs.new_empty(2 * MIB)
        return given[-1]

    with memory.limited({}), mock.patch.object(device, "fraction", 0.5):
        before, lm = device.live, shardwise.load(folder, **options)
        lm.generate("Hi", max_new_tokens=1, logits_processor=[watch])
        between = device.fraction
        lm.close()
        job = oracle.SGD | options | {"max_steps": 1, "callbacks": [lambda line: watch(None)]}
        shardwise.train(model=folder, data=oracle.uneven_examples(False, [5]), output_dir=scratch, **job)
        return seen, between, device.fraction


def test_the_allocator_enforces_the_budget_during_a_call_and_is_restored_after_it(simulator, checkpoint, tmp_path):
    seen, between, after = simulator(limits_around_calls, checkpoint("llama"), tmp_path)
    assert len(seen) > 1 and seen == pytest.approx([2 * MIB] * len(seen), rel=0.02) and between == after == 0.5


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_the_driver_and_its_libraries_can_run_out_of_memory_too(message):
    assert is_out_of_memory(RuntimeError(message)) and not is_out_of_memory(RuntimeError("CUDA error: misaligned"))
