"""The forecast for soft caps, attention sinks, latent attention and recurrent state."""

import pytest
import transformers

import shardwise
from shardwise.runtime.layers.slot_pool import RESERVED
from shardwise.sizes import GIB
from tests.planning.test_forecasts import LONG, ONE_PASS, served, trained_within
from tests.support import models

slow = pytest.mark.slow


def test_lora_of_gemma_4_at_8192_tokens_fits_one_card(tmp_path):
    transformers.Gemma4TextConfig(final_logit_softcapping=30.0, dtype="bfloat16").save_pretrained(tmp_path)
    plan = shardwise.plan(tmp_path, task="train", lora_rank=16, max_length=8192, hardware="1x24GiB")
    assert (plan.fits, plan.strategy, plan.traced) == (True, "resident", True)
    assert plan.memory_by_use["cuda:0"]["logits"] < GIB


ONE_TOKEN = [[5 + row] for row in range(8)]
BEAMS = {"max_new_tokens": 2, "num_beams": 8}
# The model, its changes, the prompts, the job, and the float32 numbers that its blocks keep for a token or a row.
CACHES = {
    "latents": ("deepseek-v2", {"kv_lora_rank": 60}, LONG[:2], {"max_new_tokens": 2}, 4 * (60 + 4)),
    "reused keys": ("gemma4", {}, LONG[:2], {"max_new_tokens": 2}, 2 * 2 * (8 + 16)),
    "state": ("mamba2", {"state_size": 64}, ONE_TOKEN, BEAMS, 3 * (64 * 64 + 4 * (64 + 2 * 2 * 64))),
}


@pytest.mark.parametrize("item", CACHES)
def test_the_cache_is_priced_by_what_each_block_keeps(tmp_path, item):
    family, changes, prompts, job, numbers = CACHES[item]
    lm = shardwise.load(models.save(models.build(family, **changes), tmp_path), device="cpu")
    lm.generate(prompts, **job)
    shape = lm.plan.settings.limit.cache
    held, needed = (shape.states, 64) if item == "state" else (shape.slots, 2 * 93)
    assert held == needed and lm.plan.memory_by_use["cpu"]["cache"] == 4 * numbers * (RESERVED + held)


JOBS = {
    "long prompts": ([*LONG[:3], [7] * 65], {"max_new_tokens": 2}),
    "many rows": (ONE_TOKEN, BEAMS),
    "scoring": ([LONG[0][:70], *([row, 3, 4] for row in range(2, 9))], {}),
    "training": ([70, 66, 5], ONE_PASS | {"save_steps": 0}),
}
LARGER_STATE = {
    "qwen3.5": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "jamba": {"mamba_d_state": 32},
    "falcon-h1": {"mamba_d_state": 64, "mamba_chunk_size": 32},
    "mamba2": {"state_size": 64, "chunk_size": 64},
}
CASES = [
    pytest.param(family, job, marks=[slow] * ((family, job) != ("falcon-h1", "many rows")))
    for family in [*LARGER_STATE, "lfm2", "gemma2-soft-caps", "gemma4", "gpt-oss", "deepseek-v2"]
    for job in JOBS
]


@pytest.mark.parametrize(("family", "job"), CASES)
def test_the_forecast_holds(simulator, tmp_path, family, job):
    folder = models.save(models.build(family, **LARGER_STATE.get(family, {})), tmp_path / "model")
    if job == "training":
        peaks = simulator(trained_within, folder, tmp_path / "run", {"sim:0": GIB}, *JOBS[job])
    else:
        peaks = simulator(served, folder, *JOBS[job])
    peak, forecast = peaks["sim:0"]
    assert peak <= forecast
