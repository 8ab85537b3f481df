"""Weights that some process, or every process, leaves unused in a step."""

import functools

import pytest
import torch
import transformers

import shardwise
from tests.layouts.training.test_distributed import assert_same_run, trainer_options
from tests.support import models, oracle

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]

TOKENS = {"vocab_size": models.VOCABULARY, "eos_token_id": models.END, "pad_token_id": 0, "decoder_start_token_id": 0}
SWITCH = {"d_kv": 8, "d_ff": 24, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2, "router_jitter_noise": 0.0}
SWITCH |= {"num_experts": 8, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
LAYERS = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
LAYERS |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "dropout": 0.0, "attention_dropout": 0.0}
NLLB = {"num_experts": 8, "encoder_sparse_step": 2, "decoder_sparse_step": 2, "moe_token_dropout": 0.0}
NLLB |= {
    "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0,
    "expert_capacity": 64,
    "moe_eval_capacity_token_fraction": 9.0,
}
CONFIGS = {
    "switch": ("switch_transformers", SWITCH),
    "nllb": ("nllb-moe", LAYERS | NLLB),
    "all-dropped": ("m2m_100", LAYERS | {"encoder_layerdrop": 1.0, "decoder_layerdrop": 1.0}),
}
ADAMW = {"optimizer": "adamw", "learning_rate": 1e-3, "weight_decay": 0.5}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Each step has three short examples, which choose few of the experts."""

    @functools.cache
    def make(family):
        kind, settings = CONFIGS[family]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, d_model=32, **TOKENS, **settings)
            model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        steps = {"max_steps": 3, "batch_size": 3, "micro_batch_tokens": 3, "weight_decay": 0.5, "device": "cpu"}
        data = oracle.uneven_examples(True, (2, 3, 2, 3, 3, 2, 2, 3, 2))
        return oracle.SGD | steps | {"model": models.save(model, tmp_path_factory.mktemp(family)), "data": data}

    return make


def train_without_torchs_switch(**job):
    """torch has `set_reduce_scatter_unused_params` only from 2.13."""
    from torch.distributed.fsdp import FSDPModule

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        return shardwise.train(**job)


LORA = {"lora_rank": 2, "lora_alpha": 20}
QUICK = [("fsdp-2.11", "switch", {}), ("zero2", "switch", {}), ("zero3", "switch", {})]
EVERY = [
    (trainer, family, changes)
    for trainer in ("ddp", "fsdp", "fsdp-2.11", "zero1", "zero2", "zero2-offload", "zero3", "zero3-offload")
    for family, changes in [("nllb", {}), ("switch", LORA | {"gradient_checkpointing": "on"})]
]


@pytest.mark.parametrize(
    ("trainer", "family", "changes"), QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in EVERY]
)
def test_ranks_that_use_different_experts_give_one_processs_weights(two, job, tmp_path, trainer, family, changes):
    train = train_without_torchs_switch if trainer.endswith("2.11") else shardwise.train
    options = job(family) | changes
    found = two(
        train, **options, **trainer_options(trainer.removesuffix("-2.11"), tmp_path), output_dir=tmp_path / "two"
    )
    assert_same_run(found, shardwise.train(**options, output_dir=tmp_path / "one"))


@pytest.mark.parametrize("second", ["ddp", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fsdp", "zero2"))])
def test_adamw_under_ddp_moves_experts_that_no_rank_has_used_and_resumes(two, job, tmp_path, second):
    options, two_ranks = job("switch") | ADAMW, {"output_dir": tmp_path / "two"}
    two(shardwise.train, **options | {"max_steps": 1}, strategy="ddp", **two_ranks)
    found = two(shardwise.train, **options, **trainer_options(second, tmp_path), **two_ranks, resume=True)
    assert_same_run(found, shardwise.train(**options, output_dir=tmp_path / "one"), 5e-5)


def test_a_step_in_which_layerdrop_skips_every_adapter_only_decays_them(two, job, tmp_path):
    options = job("all-dropped") | LORA | {"dropout": None, "max_steps": 1}
    found = two(shardwise.train, **options, output_dir=tmp_path / "two")
    expected = shardwise.train(**options, output_dir=tmp_path / "one")
    assert found.metrics[0]["grad_norm"] == expected.metrics[0]["grad_norm"] == 0
    assert_same_run(found, expected)


@pytest.mark.parametrize("trainer", ["zero2-offload", pytest.param("zero3-offload", marks=pytest.mark.slow)])
def test_an_offloaded_optimizer_runs_a_step_again_after_float16_overflows(two, checkpoint, tmp_path, trainer):
    data = oracle.uneven_examples(False, (2, 3))  # with so few tokens, the first loss scale is too large
    options = oracle.SGD | {"model": checkpoint("llama"), "data": data, "max_steps": 2, "device": "cpu"}
    options |= {"dtype": "float16", "batch_size": 2}
    found = two(shardwise.train, **options, **trainer_options(trainer, tmp_path), output_dir=tmp_path / "two")
    assert_same_run(found, shardwise.train(**options, output_dir=tmp_path / "one"), 1e-3)
