"""Quantised experts: the answers, and what is said where it cannot apply."""

import pytest
import torch

import shardwise
from tests.support import mixtures, models, oracle
from tests.support.layouts import DEVICE_LAYOUTS, options_for
from tests.support.quantised import NF4, SCHEMES, dequantised, quantised


def assert_answers_alike(folder, scheme, **options):
    lm = shardwise.load(folder, **SCHEMES[scheme], **options)
    model = mixtures.dequantised(folder, **SCHEMES[scheme])
    (oracle.assert_scores_within_rounding if scheme == "int8" else oracle.assert_scores_alike)(lm, model)
    oracle.assert_generates_alike(lm, model, oracle.PROMPTS[:2], max_new_tokens=5)


QUICK = [("qwen3_moe", "nf4", "resident"), ("gpt_oss", "int8", "disk")]


@pytest.mark.parametrize(
    ("kind", "scheme", "layout"),
    [
        pytest.param(kind, scheme, layout, marks=[pytest.mark.slow] * ((kind, scheme, layout) not in QUICK))
        for kind in mixtures.MIXTURES
        for scheme in SCHEMES
        for layout in ("resident", "disk")
    ],
)
def test_each_expert_is_quantised_as_bitsandbytes_would(kind, scheme, layout):
    folder = mixtures.folder(kind)
    assert_answers_alike(folder, scheme, **options_for(layout, folder))


def assert_answers_alike_on_devices(folder, layout):
    assert_answers_alike(folder, "nf4", **options_for(layout, folder, "sim:0", "sim:1"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", DEVICE_LAYOUTS)
def test_quantised_experts_on_accelerators(simulator, layout):
    simulator(assert_answers_alike_on_devices, mixtures.folder("qwen3_moe"), layout)


def test_experts_stay_wide_when_told_to_and_when_skipped():
    folder = mixtures.folder("qwen3_moe")
    model = dequantised(folder, quantised(folder, **NF4))
    oracle.assert_scores_alike(shardwise.load(folder, **NF4, quantize_experts=False), model)
    skipping = shardwise.load(folder, **NF4, llm_int8_skip_modules="experts")
    oracle.assert_scores_alike(skipping, model)


def test_an_export_keeps_experts_wide_and_they_can_be_quantised_on_loading(command, tmp_path):
    folder, out = mixtures.folder("qwen3_moe"), tmp_path / "out"
    status, _, errors = command("export", folder, out, "--load-in-4bit")
    assert status == 0 and "The experts are written unquantised" in errors
    name = "model.layers.1.mlp.experts.down_proj"
    assert torch.equal(quantised(out).get_parameter(name), models.reference(folder).get_parameter(name))
    lm = shardwise.load(out, load_in_4bit=True)
    oracle.assert_scores_alike(lm, mixtures.dequantised(folder, **NF4))
