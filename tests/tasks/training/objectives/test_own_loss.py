"""A loss of the user's own. The matrix has it in each family and layout."""

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from tests.layouts.training.test_distributed import assert_same_run, trainer_options, uneven_job
from tests.support import models, offloading, oracle, own_code

pytestmark = pytest.mark.shallow

FOCAL = f"{own_code.__file__}:focal"
TRAINERS = ["ddp", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fsdp", "zero1", "zero2", "zero3"))]


def cross_entropy(logits, labels):
    logits[:, 0] += 0  # writing to them is allowed
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none")


def failing_on_a_rare_label(logits, labels):
    assert not labels.eq(269).any(), "a rare label"
    return cross_entropy(logits, labels)


@pytest.mark.steps_only
@pytest.mark.parametrize("extra", [{}, pytest.param({"dtype": "float16", "lora_rank": 2}, marks=pytest.mark.slow)])
def test_cross_entropy_as_a_function_gives_the_usual_run(checkpoint, tmp_path, monkeypatch, extra):
    monkeypatch.setattr("shardwise.tasks.training.objectives.sft._PIECES", 10_000)  # three tokens a call
    job = uneven_job(checkpoint, "gpt2") | extra
    found = shardwise.train(**job, loss=cross_entropy, output_dir=tmp_path / "own")
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "usual"), 1e-3 if extra else 1e-5)


@pytest.mark.steps_only
def test_an_offloaded_head_learns_from_it(checkpoint, tmp_path):
    examples = oracle.uneven_examples(False)
    with offloading.offloading([("disk",) * 3]):
        run = shardwise.train(model=checkpoint("neox"), data=examples, **oracle.SGD, loss=FOCAL, output_dir=tmp_path)
    oracle.assert_run_matches(run, own_code.with_loss(models.reference(checkpoint("neox"))), examples)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_ranks_change_nothing_of_a_partly_frozen_run(two, checkpoint, tmp_path, trainer):
    job = uneven_job(checkpoint, "llama") | {"loss": FOCAL, "freeze": own_code.lowest_parts(checkpoint("llama"))}
    found = two(shardwise.train, **job, **trainer_options(trainer, tmp_path), output_dir=tmp_path / "two")
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "one"), 1e-4)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_failure_on_one_rank_leaves_the_last_whole_step(two, checkpoint, tmp_path, trainer):
    rows = [*oracle.uneven_examples(False), {"input_ids": [5, 269], "labels": [5, 269]}]
    job = oracle.SGD | {"model": checkpoint("gpt2"), "data": rows, "batch_size": 2, "max_steps": 3, "seed": 1}
    job |= {"optimizer": "adamw", "learning_rate": 1e-3}
    ranks = job | trainer_options(trainer, tmp_path) | {"output_dir": tmp_path / "two"}
    with pytest.raises(ShardwiseError, match=r"after step [12], which is saved: the loss failing_on.* a rare label"):
        two(shardwise.train, **ranks, loss=failing_on_a_rare_label)
    found = two(shardwise.train, **ranks, loss=cross_entropy, resume=True)
    assert_same_run(found, shardwise.train(**job, output_dir=tmp_path / "one"), 1e-3)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logits, labels: logits.mean(), r"gave \[\], and must give a tensor of \[\d+\]"),
        (lambda logits, labels: logits.detach().mean(1), "raised RuntimeError.*does not require grad"),
        (lambda logits, labels: logits[:, 0].log(), "is not finite"),
        (lambda logits, labels: (logits[:, 0] * 0).sqrt(), "is not finite"),
    ],
)
@pytest.mark.steps_only
def test_a_bad_loss_is_named(checkpoint, tmp_path, loss, message):
    with pytest.raises(ShardwiseError, match=f"after step 0, which is saved: the loss <lambda> .*{message}"):
        shardwise.train(**uneven_job(checkpoint, "gpt2"), loss=loss, output_dir=tmp_path)


@pytest.mark.steps_only
def test_a_failure_in_evaluation_leaves_a_checkpoint(checkpoint, tmp_path):
    job = uneven_job(checkpoint, "gpt2") | {"eval_data": [{"input_ids": [5, 269], "labels": [5, 269]}]}
    with pytest.raises(ShardwiseError, match=r"after step 2, which is saved: .* a rare label"):
        shardwise.train(**job, loss=failing_on_a_rare_label, output_dir=tmp_path)
    with pytest.raises(ShardwiseError, match=r"given loss as <failing_on_a_rare_label in memory>"):
        shardwise.train(output_dir=tmp_path, resume=True, data=job["data"], eval_data=job["eval_data"])


@pytest.mark.steps_only
def test_another_loss_on_resuming_gets_a_note_and_competes_alone(checkpoint, tmp_path, caplog):
    job = uneven_job(checkpoint, "gpt2") | {"output_dir": tmp_path, "load_best_model_at_end": True}
    shardwise.train(**job | {"max_steps": 2})
    run = shardwise.train(**job, loss=FOCAL, resume=True)
    assert f"--loss was None and is now {FOCAL}" in caplog.text
    before, after = (line["eval_loss"] for line in run.metrics if "eval_loss" in line)
    assert after > before and run.exported_step == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": "focal"}, "names no function. Give --loss as"),
        ({"loss": f"{FOCAL}s"}, "Did you mean focal"),
        ({"loss": FOCAL, "objective": "dpo"}, "--loss has no effect with --objective dpo"),
    ],
)
def test_a_loss_that_cannot_be_used_is_refused(checkpoint, tmp_path, changes, message):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(**uneven_job(checkpoint, "gpt2") | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
