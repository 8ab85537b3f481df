"""--router-aux-loss-coef, against the loss that transformers adds for each example."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.api.train import Run
from shardwise.runtime import assembly
from tests.support import mixtures, models, oracle
from tests.support.layouts import options_for

pytestmark = pytest.mark.steps_only

EXAMPLES = oracle.uneven_examples(False, (9, 20, 3, 7))
COEF = 0.7


def assert_balances_as_transformers(folder, tmp_path, **options):
    settings = {"model": folder, "data": EXAMPLES, "eval_data": EXAMPLES, "output_dir": tmp_path} | oracle.SGD
    *steps, evaluation = shardwise.train(**settings, router_aux_loss_coef=COEF, **options).metrics
    model = models.reference(folder)
    model.config.output_router_logits, model.router_aux_loss_coef, model.aux_loss_coef = True, COEF, COEF
    history, weights = oracle.trained(model, EXAMPLES)
    totals = [line | {"loss": line["loss"] + COEF * line["aux_loss"]} for line in steps]
    oracle.assert_same_training(Run(tmp_path, totals), history, weights)
    plain = oracle.sgd_steps(models.reference(tmp_path / "model"), EXAMPLES, 1, 0)[0][0]
    assert evaluation["eval_loss"] == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("granitemoe", {"micro_batch_tokens": 20, "gradient_checkpointing": True}),
        *(pytest.param(kind, {}, marks=pytest.mark.slow) for kind in ("qwen3_moe", "gpt_oss", "jetmoe")),
    ],
)
def test_the_models_own_loss_is_added_for_each_example(kind, options, tmp_path):
    unreported = kind == "granitemoe" and transformers.__version__.startswith("5.17")
    with pytest.raises(shardwise.ShardwiseError, match="upgrade transformers") if unreported else nullcontext():
        assert_balances_as_transformers(mixtures.folder(kind), tmp_path, **options)


def test_padding_is_left_out_of_it(tmp_path, monkeypatch):
    probe = assembly.probe
    monkeypatch.setattr(assembly, "probe", lambda *args: dataclasses.replace(probe(*args), packing=False, head=False))
    assert_balances_as_transformers(mixtures.folder("qwen3_moe"), tmp_path)


def assert_balances_on_two_devices(folder, tmp_path):
    assert_balances_as_transformers(folder, tmp_path, **options_for("split", folder, "sim:0", "sim:1"))


@pytest.mark.slow
def test_routers_on_two_devices_are_balanced_together(simulator, tmp_path):
    simulator(assert_balances_on_two_devices, mixtures.folder("qwen3_moe"), tmp_path)


def test_a_config_that_asks_for_it_does_not_turn_it_on(tmp_path):
    folder = mixtures.folder("granitemoe", output_router_logits=True, router_aux_loss_coef=COEF)
    run = shardwise.train(model=folder, data=EXAMPLES, output_dir=tmp_path, **oracle.SGD)
    oracle.assert_run_matches(run, models.reference(mixtures.folder("granitemoe")), EXAMPLES)
    assert "aux_loss" not in run.metrics[0]


def test_a_model_without_such_a_loss_is_refused(tmp_path):
    with pytest.raises(ShardwiseError, match="no load-balancing loss"):
        shardwise.train(
            model=mixtures.folder("llama4_text", torch.float32),
            data=EXAMPLES,
            output_dir=tmp_path,
            router_aux_loss_coef=1,
        )
