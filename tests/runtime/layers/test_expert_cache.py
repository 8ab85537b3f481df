"""The one cache of streamed experts: the answers while it evicts, what it reads and keeps, and files that change."""

import os
import shutil

import pytest
import torch

import shardwise
from shardwise import compat
from shardwise.runtime.layers import expert_cache, experts
from shardwise.runtime.layers.expert_cache import ExpertCache
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights import open_file
from shardwise.weights.open_file import OpenFile
from shardwise.weights.sources import FileTensor, MemoryTensor
from tests.support import gguf_files, mixtures, models, oracle, patches

ON_DISK = {"device_map": {"": "disk"}, "device": "cpu", "dtype": "float32"}


@pytest.fixture
def slots(monkeypatch):
    """Gives every cache this many slots. Unless the page cache has room, reads are direct and experts are guessed."""

    def give(count, page_cache=0, resize=ExpertCache.resize):
        monkeypatch.setattr(expert_cache, "free_host_memory", lambda: page_cache)
        monkeypatch.setattr(
            ExpertCache, "resize", lambda cache, size: resize(cache, size and count * cache._slot_bytes)
        )

    return give


def cache_of(lm):
    return lm._session.model.expert_cache


@pytest.mark.covering
@pytest.mark.parametrize(("count", "page_cache"), [(1, 0), (3, 0), (6, 0), (2, 2**40)])
@pytest.mark.parametrize("kind", ["Q8_0", "F16", "MXFP4"])
@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "gemma4-experts"])
def test_the_kernel_gives_transformers_answers_while_the_cache_evicts(
    name, kind, count, page_cache, slots, tmp_path, monkeypatch
):
    model, metadata, tensors = gguf_files.contents(name, kind)
    slots(count, page_cache)
    lm = shardwise.load(gguf_files.write(tmp_path / "model.gguf", metadata, tensors), **ON_DISK)
    monkeypatch.setattr(experts, "_sorted", patches.forbidden("an expert was computed on its own"))
    ids = [5 + 7 * each % 200 for each in range(14)]
    with torch.no_grad():
        ((found,),) = lm.generate([ids[:9]], max_new_tokens=6, min_new_tokens=6, do_sample=False, logprobs=True)
        logprobs = model(torch.tensor([ids[:9] + list(found.token_ids)])).logits[0, 8:-1].log_softmax(-1)
    expected = logprobs[range(6), list(found.token_ids)]
    assert list(found.token_logprobs) == pytest.approx(expected.tolist(), abs=0.01)
    counts = cache_of(lm).counts
    assert len(cache_of(lm).slots) <= count < counts["used"] - counts["kept"]
    assert counts["guessed"] == 0 if page_cache else 0 < counts["right"] <= counts["guessed"]


@pytest.mark.steps_only
@pytest.mark.parametrize(
    ("count", "recomputed"), [(3, "on"), (3, "off"), pytest.param(0, "on", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])  # The kernel cannot read the second one's matrices.
def test_lora_gives_transformers_steps_while_the_cache_evicts(kind, count, recomputed, slots, tmp_path):
    folder, examples = mixtures.folder(kind), oracle.uneven_examples(False, (9, 20, 3))
    lora = {"lora_rank": 2, "lora_alpha": 4, "lora_target_modules": "q_proj"}
    slots(count)
    options = oracle.SGD | lora | ON_DISK | {"gradient_checkpointing": recomputed}
    run = shardwise.train(model=folder, data=examples, output_dir=tmp_path, **options)
    oracle.assert_run_matches(run, oracle.with_starting_adapter(models.reference(folder), folder, **lora), examples)


@pytest.mark.parametrize("count", [1, 16])
def test_only_chosen_experts_are_read_and_those_that_are_kept_only_once(count, slots, monkeypatch):
    folder = mixtures.folder("granitemoe")
    slots(count)
    monkeypatch.setattr(compat, "router_beside", lambda *_: None)  # so that nothing is guessed
    lm, model = shardwise.load(folder, **ON_DISK), models.reference(folder)
    name, chosen, offsets = "model.layers.1.block_sparse_moe.experts", [], []
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: chosen.extend(args[1].unique().tolist()))
    oracle.generate(model, [40, 41, 42, 43], max_new_tokens=6)

    def spy(file, memory, offset, size, direct, real=OpenFile.read_pages):
        offsets.append(offset + size - 1)
        return real(file, memory, offset, size, direct=direct)

    monkeypatch.setattr(OpenFile, "read_pages", spy)
    lm.generate([[40, 41, 42, 43]], max_new_tokens=6)
    stack = lm._session.spec.sources[f"{name}.down_proj"]
    read = [(each - stack.offset) // stack.row_bytes for each in offsets if 0 <= each - stack.offset < stack.nbytes]
    assert lm._session.root.fast.replay and len(chosen) > len(set(chosen)) > 2
    assert sorted(read) == sorted(chosen if count == 1 else set(chosen))


def two_blocks(room):
    cache = ExpertCache()
    stacks = [LazyWeight(MemoryTensor(torch.randn(4, 4, 4).bfloat16()), torch.float32, "cpu") for _ in range(2)]
    blocks = [cache.add([stack], inputs_first=False) for stack in stacks]
    cache.resize(room * 32)
    return cache, blocks, stacks


def test_the_blocks_share_the_slots_by_recent_use():
    cache, (first, second), stacks = two_blocks(3)
    cache.choose(first, [0, 1, 2], [5, 1, 9], 15)
    cache.choose(second, [3], [15], 15)
    assert cache.slots.keys() == {0, 2, 7}
    for _ in range(200):
        cache.choose(first, [1], [1], 1)
        cache.choose(second, [0, 2], [1, 1], 2)
    assert cache.slots.keys() == {1, 4, 6}
    cache.resize(32)
    assert [bool(each.cached) for stack in stacks for each in stack.experts] == [False, True] + [False] * 6
    assert torch.equal(stacks[0].experts[1].cached().operand, stacks[0].source.operand[1])


def test_a_guess_never_takes_the_slot_of_an_expert_that_is_wanted():
    cache, (first, second), _ = two_blocks(2)
    waves = cache.arrivals(cache.choose(first, [0, 1, 2], [1, 1, 1], 1), guessed=[5, 6])
    assert [(set(wave), set(cache.slots)) for wave in waves] == [({0, 1}, {0, 1}), ({2}, {2, 5})]
    cache.choose(second, [1, 3], [1, 1], 1)
    assert cache.counts == {"used": 5, "kept": 0, "guessed": 2, "right": 1}


def test_a_block_whose_guesses_are_wasted_stops_guessing_for_a_while():
    cache, (first, second), _ = two_blocks(4)
    list(cache.arrivals(cache.choose(first, [0], [1], 1), guessed=[5, 6]))
    credits = [cache.choose(second, [0], [1], 1) and cache.credit[second] for _ in range(50)]
    assert credits[0] < credits[30] < 0 < credits[-1]


@pytest.mark.parametrize("has_direct_reads", [True, False])
def test_a_read_gives_the_bytes_at_any_offset_up_to_the_files_end(has_direct_reads, tmp_path, monkeypatch):
    numbers = torch.arange(3 * 1500, dtype=torch.float32).view(3, 30, 50)
    (tmp_path / "file").write_bytes(b"header" + numbers.numpy().tobytes())
    stack = LazyWeight(FileTensor(OpenFile(tmp_path / "file"), 6, numbers.shape, torch.float32), torch.float32, "cpu")
    if not has_direct_reads:
        monkeypatch.delattr(open_file.os, "O_DIRECT", raising=False)
    monkeypatch.setattr(expert_cache, "free_host_memory", lambda: 0)
    cache = ExpertCache()
    block = cache.add([stack], inputs_first=False)
    cache.resize(2**20)
    cache.choose(block, [0, 1, 2], [1, 1, 1], 1)
    assert torch.equal(torch.stack([each.cached().operand for each in stack.experts]), numbers)


@pytest.mark.parametrize("truncated", [True, False])
def test_a_file_that_changes_gives_the_clear_error(truncated, slots, tmp_path):
    folder = shutil.copytree(mixtures.folder("qwen3_moe"), tmp_path / "model")
    slots(2)
    on_disk = {f"model.layers.{block}.mlp.experts": "disk" for block in range(2)}
    lm = shardwise.load(folder, **ON_DISK | {"device_map": {"": "cpu"} | on_disk})
    lm.generate("Hi", max_new_tokens=2)
    os.truncate(folder / "model.safetensors", 5000) if truncated else os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(shardwise.ShardwiseError, match=r"model\.safetensors was overwritten or truncated"):
        lm.generate("The sky", max_new_tokens=2)
