"""Mixtures of experts give the answers of transformers, by the kernel and one expert at a time."""

import pytest
import torch

import shardwise
from shardwise import compat
from shardwise.kernels.mixture import mixture
from shardwise.runtime.layers import block_experts, experts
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


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_a_replayed_step_runs_no_python_for_resident_experts(kind, monkeypatch):
    folder, calls = mixtures.folder(kind), []
    lm = shardwise.load(folder, device="cpu", dtype="float32")
    monkeypatch.setattr(experts, "_mixture", patches.forbidden("the experts were left to Python"))
    monkeypatch.setattr(block_experts, "mixture", lambda *args: calls.append(1) or mixture(*args))
    oracle.assert_generates_alike(lm, models.reference(folder), PROMPTS[:1], max_new_tokens=12)
    assert len(calls) == 2 * 3  # in each block: the prompt, an eager step and the recording


def test_an_activation_that_the_kernel_lacks_is_left_to_torch():
    folder = mixtures.folder("qwen3_moe", hidden_act="gelu")
    assert_answers_alike(folder, **options_for("half-on-disk", folder))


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
