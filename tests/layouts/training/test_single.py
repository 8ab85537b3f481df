import json

import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.runtime.trainer import Trainer
from tests.support import layouts, models, oracle
from tests.support.remembering import remembered

pytestmark = pytest.mark.steps_only

CPU = {"device": "cpu", "save_steps": 0}


def weights_of(run):
    return models.reference(run.output_dir / "model").state_dict()


@remembered
def unclipped_steps(folder):
    model = models.reference(folder)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder)
    return examples, oracle.trained(model, examples, max_grad_norm=0)


def assert_sgd_matches(folder, scratch, options):
    examples, expected = unclipped_steps(folder)
    run = shardwise.train(model=folder, data=examples, output_dir=scratch, save_steps=0, **oracle.SGD, **options)
    oracle.assert_same_training(run, *expected)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("tokens", "checkpointing"), [(1, "on"), (1, "off"), (1000, "on"), (1000, "off")])
@pytest.mark.parametrize("family", ["gpt2", "neox", "t5"])
@pytest.mark.covering
def test_sgd_equals_a_plain_loop_however_the_batch_is_cut(
    request, checkpoint, tmp_path, family, tokens, checkpointing, split
):
    options = layouts.options_for("split" if split else "resident", checkpoint(family), "sim:0", "sim:1")
    options |= {"micro_batch_tokens": tokens, "gradient_checkpointing": checkpointing, "max_grad_norm": 0}
    if split:
        request.getfixturevalue("simulator")(assert_sgd_matches, checkpoint(family), tmp_path, options)
    else:
        assert_sgd_matches(checkpoint(family), tmp_path, options)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_optimizers_and_schedules_are_those_of_transformers(checkpoint, tmp_path, optimizer):
    model, examples = models.reference(checkpoint("llama")), oracle.uneven_examples(False, [30])
    options = {
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.5,
        "max_grad_norm": 0,
    }
    run = shardwise.train(
        model=checkpoint("llama"),
        data=examples,
        output_dir=tmp_path,
        max_steps=5,
        optimizer=optimizer,
        **({"adam_beta2": 0.9} if optimizer == "adamw" else {}),
        **options,
        **CPU,
    )
    groups = [
        {
            "params": [each for each in model.parameters() if each.ndim == ndim],
            "weight_decay": 0.5 * (ndim - 1),
        }
        for ndim in (1, 2)
    ]
    if optimizer == "adamw":
        plain = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.9))
    else:
        plain = transformers.Adafactor(groups, lr=0.01, scale_parameter=False, relative_step=False)
    schedule = transformers.get_scheduler("cosine", plain, 2, 5)
    for line in run.metrics:
        assert line["learning_rate"] == pytest.approx(schedule.get_last_lr()[0])
        model(**{key: torch.tensor([ids]) for key, ids in examples[0].items()}).loss.backward()
        plain.step(), plain.zero_grad(), schedule.step()
    oracle.assert_same_weights(weights_of(run), model.state_dict(), 3e-4)


def test_a_short_last_batch_uses_every_row(checkpoint, tmp_path):
    rows = [{"prompt": "a", "completion": "b" * at} for at in range(1, 6)]
    run = shardwise.train(
        model=checkpoint("gpt2"),
        data=rows,
        output_dir=tmp_path,
        batch_size=4,
        learning_rate=0,
        dropout=0,
        **CPU,
    )
    expected = sum(
        oracle.logprob(models.reference(checkpoint("gpt2")), "a", row["completion"] + "<|endoftext|>") for row in rows
    )
    assert (len(run.metrics), sum(line["tokens"] for line in run.metrics)) == (2, 20)
    assert sum(line["loss"] * line["tokens"] for line in run.metrics) == pytest.approx(-expected, rel=1e-5)


def test_packed_examples_do_not_see_each_other(checkpoint, tmp_path):
    losses = []
    for at, other in enumerate(["a long neighbour", "A LONG NEIGHBOUR"]):
        data = [[{"text": other}], [{"text": "the same"}]]
        run = shardwise.train(
            model=checkpoint("neox"), data=data, output_dir=tmp_path / str(at), micro_batch_tokens=500, **CPU
        )
        losses.append((run.metrics[0]["train_data_loss"], run.metrics[0]["train_data_2_loss"]))
    assert losses[0][0] != pytest.approx(losses[1][0])
    assert losses[0][1] == pytest.approx(losses[1][1], abs=1e-6)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(("family", "use_cache"), [("gpt2", True), ("gpt2", False), ("t5", True)])
@pytest.mark.covering
def test_checkpointing_with_dropout_gives_the_same_steps_and_keeps_less(tmp_path, family, use_cache, lora_rank):
    model, runs, kept = models.build(family, use_cache=use_cache), [], []
    for switch in ("off", "on"):
        kept.append(0)

        def count(tensor):
            kept[-1] += tensor.numel() * (not tensor.is_meta)  # planning traces a pass too
            return tensor.detach()

        options = oracle.SGD | CPU | {"dropout": 0.2, "micro_batch_tokens": 999}
        options |= {"lora_rank": lora_rank, "lora_dropout": 0.2} if lora_rank else {}
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            runs.append(
                shardwise.train(
                    model=model,
                    tokenizer=models.byte_tokenizer(),
                    data=[{"text": "some words " * 8}],
                    output_dir=tmp_path / switch,
                    gradient_checkpointing=switch,
                    **options,
                )
            )
    assert runs[1].metrics[0]["grad_norm"] == pytest.approx(runs[0].metrics[0]["grad_norm"]) != 0
    oracle.assert_same_weights(weights_of(runs[1]), weights_of(runs[0]))
    assert kept[1] < kept[0] / 3
    config = json.loads((tmp_path / "on/model/config.json").read_text())
    assert (config["use_cache"], config.get("resid_pdrop", config.get("dropout_rate"))) == (True, 0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_half_precision_file_trains_on_float32_masters(tmp_path, dtype):
    folder = models.save(models.build("llama").bfloat16(), tmp_path / "base")
    examples, model = oracle.uneven_examples(False), models.reference(folder)
    run = shardwise.train(
        model=folder,
        data=examples,
        output_dir=tmp_path / "run",
        dtype=dtype,
        **oracle.SGD | {"learning_rate": 1e-4},
        **CPU,
    )
    before = model.lm_head.weight.detach().clone()
    oracle.sgd_steps(model, examples, 2, 1e-4, 1.0)
    found, expected = weights_of(run)["lm_head.weight"] - before, model.lm_head.weight - before
    assert 0 < expected.abs().max() < 1e-4  # far below what bfloat16 can tell apart
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_float16_gradients_that_overflow_are_retried_at_a_lower_scale(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.runtime.trainer._FIRST_SCALE", 2.0**30)
    examples = oracle.uneven_examples(False)
    run = shardwise.train(
        model=checkpoint("neox"), data=examples, output_dir=tmp_path, dtype="float16", **oracle.SGD, **CPU
    )
    expected = oracle.sgd_steps(models.reference(checkpoint("neox")), examples, 2, 0.05, 1.0)
    assert [line["grad_norm"] for line in run.metrics] == pytest.approx([norm for _, norm in expected], rel=0.02)


def test_a_non_finite_loss_stops_the_run_and_exports_nothing(checkpoint, tmp_path, monkeypatch):
    def step(self, *arguments, real=Trainer.step):
        if (tmp_path / "checkpoints/step-000002").exists():
            self._parameters["transformer.h.1.mlp.c_fc.weight"].data[0, 0] = torch.nan
        return real(self, *arguments)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(ShardwiseError, match=r"step 3.*transformer\.h\.1\.mlp\.c_fc"):
        shardwise.train(
            model=checkpoint("gpt2"), data=[{"text": "words"}], output_dir=tmp_path, max_steps=5, save_steps=1
        )
    assert not (tmp_path / "model").exists()
    assert shardwise.load(tmp_path).score([("a", "b")])[0].logprob < 0


def test_attention_with_dropout_in_blocks_equals_attention_without(tmp_path):
    folder = models.save(models.build("gpt2", max_position_embeddings=400), tmp_path / "base")
    examples = oracle.uneven_examples(False, (300, 5))
    run = shardwise.train(
        model=folder, data=examples, output_dir=tmp_path / "run", **oracle.SGD | {"dropout": 1e-9}, **CPU
    )
    oracle.assert_run_matches(run, models.reference(folder), examples)
