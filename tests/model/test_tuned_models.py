import json

import peft
import pytest
import torch
import transformers

import shardwise
from shardwise.model.edits import with_dropout
from shardwise.model.spec import from_model
from tests.support import models, oracle

pytestmark = pytest.mark.shallow

CPU = {"device": "cpu", "save_steps": 0}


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
@pytest.mark.covering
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
