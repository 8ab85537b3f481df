"""The rows of the embedding and head that LoRA trains: those of new tokens, and of chat tokens never learned."""

from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

import shardwise
from shardwise.tasks.training import tuning
from tests.support import models, oracle
from tests.support.layouts import options_for

pytestmark = pytest.mark.shallow

CHATS = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
JOB = oracle.SGD | {"data": CHATS, "lora_rank": 2}
TEMPLATE = (
    "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
USER, SPARE, ASSISTANT, END = range(258, 262)


def base_with(folder, fill):
    """`fill` gives the rows of the last three added tokens. That of <user> is learned."""
    model, tokenizer = models.build("llama", tie_word_embeddings=False), models.byte_tokenizer()
    tokenizer.add_tokens(["<user>", "<spare>", "<assistant>", "<end>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    for matrix in (model.model.embed_tokens.weight.data, model.lm_head.weight.data):
        matrix[SPARE : END + 1] = fill(matrix)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_with(tmp_path_factory.mktemp("base"), lambda matrix: matrix.mean(0))


def changed_rows(base, run):
    before, after = (load_file(folder / "model.safetensors")["lm_head.weight"] for folder in (base, run / "model"))
    return (before != after).any(1).nonzero().flatten().tolist()


def test_rows_that_are_alike_are_trained_as_in_plain_torch(base, tmp_path):
    shardwise.train(**JOB | {"max_steps": 1, "max_grad_norm": 0}, model=base, output_dir=tmp_path)
    assert changed_rows(base, tmp_path) == [ASSISTANT, END]
    model, tokenizer = models.reference(base), shardwise.load(base).tokenizer
    ids = torch.tensor([tokenizer.encode("<user>Hi<end><assistant>Hello<end>")])
    model(ids, labels=ids.where(torch.arange(ids.shape[1]) > 4, -100)).loss.backward()
    trained = peft.PeftModel.from_pretrained(models.reference(base), tmp_path / "adapter").merge_and_unload()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        start = model.get_parameter(name)
        expected = (start - JOB["learning_rate"] * start.grad)[[ASSISTANT, END]]
        torch.testing.assert_close(trained.get_parameter(name)[[ASSISTANT, END]], expected)


@pytest.mark.parametrize(("fill", "rows"), [(lambda _: 0, [ASSISTANT, END]), (lambda matrix: matrix[5:8].flip(1), [])])
def test_zero_rows_are_trained_and_learned_rows_are_not(tmp_path, fill, rows):
    base = base_with(tmp_path / "base", fill)
    shardwise.train(**JOB, model=base, output_dir=tmp_path / "run")
    assert changed_rows(base, tmp_path / "run") == rows


@pytest.mark.slow
def test_resuming_and_lora_init_go_on_with_the_rows(base, tmp_path):
    job = JOB | {"model": base, "additional_special_tokens": "<new>"}
    shardwise.train(**job | {"max_steps": 4}, output_dir=tmp_path / "whole")
    shardwise.train(**job, output_dir=tmp_path / "resumed")
    shardwise.train(**job, output_dir=tmp_path / "second", lora_init=tmp_path / "resumed")
    shardwise.train(**job | {"max_steps": 4}, output_dir=tmp_path / "resumed", resume=True)
    whole = models.reference(tmp_path / "whole/model").state_dict()
    for run in ("resumed", "second"):
        oracle.assert_same_weights(models.reference(tmp_path / run / "model").state_dict(), whole)


def weights_after(job):
    return models.reference(shardwise.train(**job).output_dir / "model").state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mixed", "ddp", "fsdp", "deepspeed"])
def test_the_rows_are_trained_alike_in_every_layout(base, simulator, tmp_path, layout):
    job = JOB | {"model": base, "data": CHATS * 2, "output_dir": tmp_path / "other"}
    if layout == "mixed":
        found = simulator(weights_after, job | options_for(layout, base, "sim:0", "sim:1"))
    else:
        found = weights_after(job | {"processes": 2, "strategy": layout})
    oracle.assert_same_weights(found, weights_after(job | {"output_dir": tmp_path / "plain"}))


def test_a_checkpoint_that_did_not_train_them_goes_on_without(base, tmp_path):
    job = JOB | {"model": base, "output_dir": tmp_path, "optimizer": "adamw"}
    with mock.patch.object(tuning, "untrained_tokens", return_value=set()):
        shardwise.train(**job)
    assert shardwise.train(**job | {"max_steps": 3}, resume=True).metrics[-1]["step"] == 3
    assert changed_rows(base, tmp_path) == []


def test_resizing_in_plain_peft_leaves_flan_t5_its_own_head(checkpoint, tmp_path):
    job = JOB | {"model": checkpoint("flan-t5"), "additional_special_tokens": [f"<{at}>" for at in range(20)]}
    shardwise.train(**job, output_dir=tmp_path / "first")
    merged, base = models.reference(tmp_path / "first/model"), models.reference(checkpoint("flan-t5"))
    base.resize_token_embeddings(merged.config.vocab_size)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "first/adapter").eval()
    ids = torch.tensor([[5, 6, 275]])
    torch.testing.assert_close(
        *(each(input_ids=ids, labels=ids).logits for each in (adapted, merged)), atol=1e-4, rtol=0
    )
    shardwise.train(**job, output_dir=tmp_path / "second", lora_init=tmp_path / "first")
    torch.testing.assert_close(
        models.reference(tmp_path / "second/model").lm_head.weight[:258], merged.lm_head.weight[:258]
    )
