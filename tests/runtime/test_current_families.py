"""Capped and scaled logits, attention sinks, latent attention and hybrids, against plain transformers."""

from dataclasses import replace

import pytest
import torch

import shardwise
from shardwise.runtime.root import FastPaths
from tests import test_matrix as matrix
from tests.runtime.test_fast_paths import in_short_passes
from tests.support import layouts, models, oracle

CURRENT = [*models.VARIANTS, *models.HYBRIDS]
slow = pytest.mark.slow


def assert_takes_the_fast_paths(family, fast):
    curved = family in ("gemma4", "granite", "falcon-h1", "granite-hybrid")
    attends_only = family not in models.HYBRIDS
    assert replace(fast, experts=False) == FastPaths(
        attention=True,
        packing=attends_only,
        head=True,
        replay=family not in ("llama4", "jamba"),
        joining=True,
        trees=attends_only and family != "llama4",
        head_tail="curve" if curved else "none",
        tiles=attends_only and family not in ("llama4", "gemma4"),
        whole_prompts=family == "jamba",
        parts=family != "jamba",
    )


@pytest.mark.parametrize("task", matrix.TASKS)
@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", CURRENT)
@pytest.mark.covering
def test_on_the_host(checkpoint, family, layout, task, tmp_path):
    assert_takes_the_fast_paths(family, shardwise.load(checkpoint(family))._session.root.fast)
    matrix.assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@slow
@pytest.mark.parametrize("task", matrix.TASKS)
@pytest.mark.parametrize("layout", ["split", "mixed"])
@pytest.mark.parametrize("family", CURRENT)
def test_on_simulated_devices(simulator, checkpoint, family, layout, task, tmp_path):
    simulator(matrix.assert_cell_matches, task, checkpoint(family), layout, tmp_path, "sim:0", "sim:1")


QUICK = ("deepseek-v3", "falcon-h1", "lfm2")


@pytest.mark.parametrize("family", [pytest.param(each, marks=[slow] * (each not in QUICK)) for each in CURRENT])
def test_unequal_prompts_share_a_batch_and_are_read_in_chunks(checkpoint, family, monkeypatch):
    lm, prompts = shardwise.load(checkpoint(family), device="cpu"), ["The sky above the", "H", "Short one"]
    shapes = in_short_passes(lm, 12, monkeypatch)
    oracle.assert_generates_alike(lm, models.reference(checkpoint(family)), prompts, num_beams=2, max_new_tokens=4)
    assert max(rows for rows, _ in shapes) == 2 * len(prompts)
    assert max(columns for _, columns in shapes) <= 12 or family == "jamba"  # it takes only whole prompts


def moved_while_paused(folder):
    lm = shardwise.load(folder, **layouts.options_for("split", folder, "sim:0", "sim:1"))
    options = {"min_new_tokens": 6, "max_new_tokens": 6}
    expected, paused = lm.generate("Hi", **options)[0][0].text, lm.stream("Hi", **options)
    first = next(paused)
    swapped = shardwise.load(folder, **layouts.options_for("split", folder, "sim:1", "sim:0"))
    lm._session.model.apply(swapped.plan)
    return first, first + "".join(paused), expected


@pytest.mark.parametrize("family", ["falcon-h1", pytest.param("deepseek-v3", marks=slow)])
def test_a_paused_stream_takes_its_state_to_another_device(simulator, checkpoint, family):
    first, found, expected = simulator(moved_while_paused, checkpoint(family))
    assert first != found == expected


def test_a_bias_that_is_added_after_the_head_counts(tmp_path):
    model = models.build("marian")
    model.final_logits_bias += torch.arange(models.VOCABULARY) % 5
    lm = shardwise.load(models.save(model, tmp_path))
    assert lm._session.root.fast.head
    oracle.assert_scores_alike(lm, models.reference(tmp_path))


@slow
@pytest.mark.parametrize("family", CURRENT)
def test_bfloat16_is_close(checkpoint, family):
    lm = shardwise.load(checkpoint(family), dtype="bfloat16")
    wide, narrow = (models.reference(checkpoint(family), dtype) for dtype in (torch.float32, torch.bfloat16))
    plain_error = max(abs(oracle.logprob(narrow, *pair) - oracle.logprob(wide, *pair)) for pair in oracle.PAIRS)
    oracle.assert_scores_alike(lm, wide, tolerance=max(1, plain_error))
    assert len(lm.generate(oracle.PROMPTS, num_beams=2, min_new_tokens=3, max_new_tokens=3)[0][0].token_ids) == 3


@slow
@pytest.mark.parametrize("family", ["deepseek-v2", "gpt-oss", "lfm2"])
def test_quantised_weights_decode_as_their_dequantised_copy(checkpoint, family):
    from tests.support.quantised import NF4, dequantised, quantised

    model = dequantised(checkpoint(family), quantised(checkpoint(family), **NF4))
    lm = shardwise.load(checkpoint(family), dtype="float32", quantize_experts=False, **NF4)  # as in transformers
    oracle.assert_generates_alike(lm, model, num_beams=2, max_new_tokens=6)
