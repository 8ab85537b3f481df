import json

import peft
import pytest
import torch
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.layouts.engine import Engine
from shardwise.model.blueprint import from_model
from shardwise.model.edits import with_dropout
from tests.support import layouts, models, oracle

CPU = {"device": "cpu", "save_steps": 0}


def weights_of(run):
    return models.reference(run.output_dir / "model").state_dict()


def assert_sgd_matches(folder, scratch, options):
    model = models.reference(folder)
    examples = oracle.uneven_examples(model.config.is_encoder_decoder)
    run = shardwise.train(model=folder, data=examples, output_dir=scratch, **oracle.SGD, **options)
    oracle.assert_run_matches(run, model, examples, options["max_grad_norm"])


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("tokens", "checkpointing"), [(1, "on"), (1, "off"), (1000, "on"), (1000, "off")])
@pytest.mark.parametrize("family", ["gpt2", "neox", "t5"])
def test_sgd_equals_a_plain_loop_however_the_batch_is_cut(
    request, checkpoint, tmp_path, family, tokens, checkpointing, split
):
    options = layouts.options_for("split" if split else "resident", models.build(family), "sim:0", "sim:1")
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
        adam_beta2=0.9,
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
def test_checkpointing_with_dropout_gives_the_same_steps_and_keeps_less(tmp_path, family, use_cache, lora_rank):
    model, runs, kept = models.build(family, use_cache=use_cache), [], []
    for switch in ("off", "on"):
        kept.append(0)

        def count(tensor):
            kept[-1] += tensor.numel() * (not tensor.is_meta)  # planning traces a pass too
            return tensor.detach()

        options = (
            oracle.SGD | CPU | {"dropout": 0.2, "lora_rank": lora_rank, "lora_dropout": 0.2, "micro_batch_tokens": 999}
        )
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
    monkeypatch.setattr("shardwise.layouts.engine._FIRST_SCALE", 2.0**30)
    examples = oracle.uneven_examples(False)
    run = shardwise.train(
        model=checkpoint("neox"), data=examples, output_dir=tmp_path, dtype="float16", **oracle.SGD, **CPU
    )
    expected = oracle.sgd_steps(models.reference(checkpoint("neox")), examples, 2, 0.05, 1.0)
    assert [line["grad_norm"] for line in run.metrics] == pytest.approx([norm for _, norm in expected], rel=0.02)


def test_a_non_finite_loss_stops_the_run_and_exports_nothing(checkpoint, tmp_path, monkeypatch):
    def step(self, *arguments, real=Engine.step):
        if (tmp_path / "checkpoints/step-000002").exists():
            self._parameters["transformer.h.1.mlp.c_fc.weight"].data[0, 0] = torch.nan
        return real(self, *arguments)

    monkeypatch.setattr(Engine, "step", step)
    with pytest.raises(ShardwiseError, match=r"step 3.*transformer\.h\.1\.mlp\.c_fc"):
        shardwise.train(
            model=checkpoint("gpt2"), data=[{"text": "words"}], output_dir=tmp_path, max_steps=5, save_steps=1
        )
    assert not (tmp_path / "model").exists()
    assert shardwise.load(tmp_path).score([("a", "b")])[0].logprob < 0


CHATS = [
    [{"role": "user", "content": ask}, {"role": "assistant", "content": say}]
    for ask, say in [("Hi", "Hello"), ("2+2?", "4"), ("Bye", "See you")]
]


def test_an_overfitted_model_answers_and_stops_in_plain_transformers(tmp_path):
    base = models.build("gpt2", vocab_size=258)
    base.generation_config.temperature = 0.6  # with sampling off, which transformers refuses to save
    data = [{"messages": chat} for chat in CHATS]
    shardwise.train(
        model=base,
        tokenizer=models.byte_tokenizer(),
        data=data,
        output_dir=tmp_path,
        pad_token="<|endoftext|>",
        max_steps=80,
        learning_rate=0.01,
        dropout=0,
        **CPU,
    )
    model, tokenizer = (
        models.reference(tmp_path / "model"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
    )
    for question, answer in CHATS:
        ids = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**ids, max_new_tokens=30)[0, ids["input_ids"].shape[1] :]
        assert tokenizer.decode(reply) == answer["content"] + "<|endoftext|>"
        assert shardwise.load(tmp_path).generate([[question]])[0][0].text == answer["content"]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(
    ("family", "rows"),
    [("gpt2", 258), ("gptj", 259), ("neox", 270), ("t5", 258), ("flan-t5", 258), ("cohere-logit-scale", 258)],
)
def test_new_tokens_start_near_the_mean_and_are_trained_and_exported(tmp_path, family, rows, lora_rank):
    folder = models.save(models.build(family, vocab_size=rows), tmp_path / "base")
    data = [{"messages": chat} for chat in CHATS]
    options = {"model": folder, "data": data, "eval_data": data, "lora_rank": lora_rank, **oracle.SGD, **CPU}
    options |= {"device_map": {"": "disk"}} if lora_rank else {}
    start = shardwise.train(**options | {"learning_rate": 0}, output_dir=tmp_path / "start")
    run = shardwise.train(**options, output_dir=tmp_path / "run")
    base, fresh, tuned = map(models.reference, (folder, start.output_dir / "model", run.output_dir / "model"))
    for matrix in ("get_input_embeddings", "get_output_embeddings"):
        old, new, learned = (getattr(model, matrix)().weight for model in (base, fresh, tuned))
        assert len(learned) == max(rows, 261)
        assert torch.equal(new[:258], old[:258])
        assert (new[258:261] - old[:258].mean(0)).abs().max() < 0.02
        assert not torch.equal(learned[259], new[259])
        assert torch.equal(learned[:258], old[:258]) == bool(lora_rank)
    tied = [model.get_output_embeddings().weight is model.get_input_embeddings().weight for model in (base, tuned)]
    assert tied[0] == tied[1]
    again = shardwise.train(
        model=run.output_dir / "model", data=data, output_dir=tmp_path / "again", **oracle.SGD, **CPU
    )
    assert again.metrics[0]["loss"] == pytest.approx(run.metrics[-1]["eval_loss"], abs=1e-5)
    if lora_rank:
        oracle.assert_scores_alike(
            shardwise.load(run.output_dir / "adapter", device="cpu"), tuned, [([258, 5, 259], [6, 260])]
        )


@pytest.mark.parametrize("saved", [None, "ln_f", "wte"])
def test_the_adapter_in_plain_peft_scores_as_the_merged_model(tmp_path, saved):
    folder = models.save(models.build("gpt2", vocab_size=258).half(), tmp_path / "base")
    data = [{"messages": chat} for chat in CHATS]
    run = shardwise.train(
        model=folder,
        data=data,
        output_dir=tmp_path / "run",
        lora_rank=2,
        lora_modules_to_save=saved,
        **oracle.SGD | {"learning_rate": 0.5},
        **CPU,
    )
    base = models.reference(folder)
    base.resize_token_embeddings(261)
    adapted, pairs = (
        peft.PeftModel.from_pretrained(base, run.output_dir / "adapter", torch_device="cpu"),
        [([258, 5, 259], [6, 260, 7])],
    )
    for result in ("model", "adapter"):
        oracle.assert_scores_alike(shardwise.load(run.output_dir / result, device="cpu"), adapted, pairs, 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_rslora": True},
        {"alpha_pattern": {"v_proj": 3}, "rank_pattern": {"q_proj": 2}, "modules_to_save": ["norm"]},
    ],
)
def test_adapters_that_peft_saved_work_as_models(checkpoint, command, tmp_path, settings):
    adapted = peft.get_peft_model(
        models.reference(checkpoint("llama")), peft.LoraConfig(init_lora_weights=False, **settings)
    ).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    oracle.assert_scores_alike(shardwise.load(tmp_path / "adapter", device_map={"": "disk"}, device="cpu"), adapted)
    assert command("export", tmp_path / "adapter", tmp_path / "plain")[0] == 0
    oracle.assert_same_weights(
        models.reference(tmp_path / "plain").state_dict(), adapted.merge_and_unload().state_dict()
    )


def test_dropout_never_turns_on_the_skipping_of_blocks():
    config = with_dropout(from_model(models.build("opt")), 0.2).config
    assert (config.dropout, config.attention_dropout, config.layerdrop) == (0.2, 0.2, 0)


def test_attention_with_dropout_in_blocks_equals_attention_without(tmp_path):
    folder = models.save(models.build("gpt2", max_position_embeddings=400), tmp_path / "base")
    examples = oracle.uneven_examples(False, (300, 5))
    run = shardwise.train(
        model=folder, data=examples, output_dir=tmp_path / "run", **oracle.SGD | {"dropout": 1e-9}, **CPU
    )
    oracle.assert_run_matches(run, models.reference(folder), examples)


@pytest.mark.parametrize("save_dtype", ["float32", "bfloat16"])
def test_what_a_narrow_file_loses_of_an_adapter_is_reported(checkpoint, tmp_path, caplog, save_dtype):
    shardwise.train(
        model=checkpoint("gpt2"),
        data=[{"text": "words"}],
        output_dir=tmp_path,
        lora_rank=2,
        save_dtype=save_dtype,
        **CPU,
    )
    assert ("of the adapter's own update" in caplog.text) == (save_dtype == "bfloat16")
    assert json.loads((tmp_path / "model/config.json").read_text())["dtype"] == save_dtype
