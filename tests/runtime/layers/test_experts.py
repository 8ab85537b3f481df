"""Experts computed one at a time: the answers, and which experts are read."""

import pytest
import torch

import shardwise
from shardwise import compat
from shardwise.runtime.layers import experts
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights.sources import FileTensor, MemoryTensor
from tests.support import mixtures, models, oracle, patches
from tests.support.layouts import DEVICE_LAYOUTS, options_for

KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind == "jetmoe")) for kind in mixtures.MIXTURES]
PROMPTS = oracle.PROMPTS[:2]


def assert_answers_alike(folder, **options):
    lm, model = shardwise.load(folder, **options), models.reference(folder)
    assert lm._session.root.fast.experts
    oracle.assert_generates_alike(lm, model, PROMPTS, max_new_tokens=6)
    oracle.assert_scores_alike(lm, model)


@pytest.mark.parametrize("kind", KINDS)
def test_streamed_experts_give_transformers_answers(kind):
    folder = mixtures.folder(kind)
    assert_answers_alike(folder, **options_for("disk", folder))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", mixtures.MIXTURES)
def test_resident_experts_give_transformers_answers(kind, dtype):
    assert_answers_alike(mixtures.folder(kind, dtype), device="cpu", dtype="float32")


def assert_answers_alike_on_devices(folder, layout):
    assert_answers_alike(folder, **options_for(layout, folder, "sim:0", "sim:1"))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(kind, layout, marks=[pytest.mark.slow] * ((kind, layout) != ("qwen3_moe", "mixed")))
        for kind in mixtures.MIXTURES
        for layout in DEVICE_LAYOUTS
    ],
)
def test_experts_on_accelerators_give_transformers_answers(simulator, kind, layout):
    simulator(assert_answers_alike_on_devices, mixtures.folder(kind), layout)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "granitemoe")) for kind in mixtures.MIXTURES]
)
def test_training_every_weight_gives_transformers_steps(kind, tmp_path):
    folder, examples = mixtures.folder(kind), oracle.uneven_examples(False, (9, 20, 3))
    run = shardwise.train(model=folder, data=examples, output_dir=tmp_path, **oracle.SGD, micro_batch_tokens=20)
    oracle.assert_run_matches(run, models.reference(folder), examples)


def test_decoding_reads_and_prefetches_only_the_chosen_experts(monkeypatch):
    folder = mixtures.folder("granitemoe")
    lm, model = shardwise.load(folder, **options_for("disk", folder)), models.reference(folder)
    name, chosen = "model.layers.1.block_sparse_moe.experts", []
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: chosen.extend(sorted(args[1][0].tolist())))
    oracle.generate(model, [40], max_new_tokens=6)
    stack, seen = lm._session.spec.sources[f"{name}.down_proj"], {"rows": [], "read_ahead": []}
    for method, found in seen.items():
        real = getattr(FileTensor, method)

        def spy(source, *args, real=real, found=found):
            if 0 <= (at := source.offset - stack.offset) < stack.nbytes:
                found.append(at // stack.row_bytes if len(source.shape) == 2 else "all")
            return real(source, *args)

        monkeypatch.setattr(FileTensor, method, spy)
    lm.generate([[40]], max_new_tokens=6)
    assert lm._session.root.fast.replay and len(set(chosen)) > 2
    assert seen == {"rows": chosen, "read_ahead": chosen}


def test_the_cache_keeps_the_most_used_and_follows_a_change():
    stored = torch.randn(8, 4, 4).bfloat16()
    cache = LazyWeight(MemoryTensor(stored), torch.float32, "cpu").experts
    cache.keep(2, torch.bfloat16)
    cache.chosen([0, 1, 2], [5, 1, 9])
    assert cache.kept == {0, 2}
    cache.chosen([1], [6])
    assert cache.kept == {0, 2}  # it is only a little ahead
    for _ in range(300):
        cache.chosen([2, 7], [1, 1])
    assert cache.kept == {2, 7}
    cache.chosen([7], [50])
    cache.keep(1, torch.bfloat16)
    assert cache.kept == {7}
    copied = [each.source.operand.data_ptr() != row.data_ptr() for each, row in zip(cache.weights, stored, strict=True)]
    assert copied == [False] * 7 + [True] and torch.equal(cache.weights[7].source.operand, stored[7])


def test_the_probe_leaves_experts_to_the_model_if_ours_differ(monkeypatch):
    monkeypatch.setattr(compat, "expert_activation", lambda _, rows: rows.chunk(2, -1)[0])
    folder = mixtures.folder("qwen3_moe", rms_norm_eps=2e-6)
    lm = shardwise.load(folder, **options_for("disk", folder))
    assert not lm._session.root.fast.experts
    assert not any(weight.active_experts for weight in lm._session.root.structure.weights)
    monkeypatch.setattr(experts, "_mixture", patches.forbidden("our experts ran"))
    oracle.assert_scores_alike(lm, models.reference(folder))


def test_a_config_that_chooses_more_experts_than_there_are_is_refused():
    with pytest.raises(shardwise.ShardwiseError, match="each token to 9 experts, but a block has at most 8"):
        shardwise.load(mixtures.folder("qwen3_moe", num_experts_per_tok=9)).generate("Hi", max_new_tokens=1)
