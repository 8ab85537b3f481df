"""A model that the caller built: its frozen weights stay so, and what cannot be honoured is refused by name."""

import json
from types import MethodType

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import convert_outputs_to_fp32
from safetensors.torch import load_file

import shardwise
from shardwise import ShardwiseError
from shardwise.model.spec import from_model
from tests.support import models, offloading, oracle, quantised

ROWS = [{"text": "Some words."}, {"text": "And others."}]
PAIR = [("Some", " words.")]
JOB = {"data": ROWS, "tokenizer": models.byte_tokenizer(), "max_steps": 2, "learning_rate": 0.01, "batch_size": 2}


class OwnLoss(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        return super().forward(**inputs)


class Helpful(transformers.LlamaForCausalLM):
    def describe(self):
        return "changes nothing"


EDITS = {
    "model.layers.0 has a hook": lambda model: model.model.layers[0].register_forward_hook(print),
    "the model has a hook": lambda model: model.register_forward_pre_hook(print),
    "lm_head.weight has a hook": lambda model: model.lm_head.weight.register_hook(torch.sign),
    "act_fn is a Tanh": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "model.probe is added": lambda model: model.model.add_module("probe", torch.nn.Identity()),
    "model.norm.forward is replaced": lambda model: setattr(model.model.norm, "forward", torch.tanh),
    "loss_function is replaced": lambda model: setattr(model, "loss_function", print),
    "self_attn.scaling is changed": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "rotary_emb.inv_freq is changed": lambda model: model.model.rotary_emb.inv_freq.mul_(1.001),
    "OwnLoss overrides forward": lambda model: setattr(model, "__class__", OwnLoss),
}


@pytest.mark.parametrize("named", EDITS)
def test_an_edit_that_would_be_dropped_is_refused_by_name(named):
    EDITS[named](model := models.build("llama"))
    with pytest.raises(ShardwiseError, match=named):
        shardwise.load(model, tokenizer=JOB["tokenizer"])


def test_ordinary_use_is_no_edit():
    model = models.build("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    model.__class__ = Helpful
    model(torch.ones(1, 120, dtype=torch.long), output_hidden_states=True)
    model.gradient_checkpointing_enable()
    model.resize_token_embeddings(280, mean_resizing=False)
    model.config.pad_token_id = models.END
    add_hook_to_module(model.model.layers[0], AlignDevicesHook("cpu"))
    model._original_forward = model.forward  # as Accelerator.prepare does under mixed precision
    model.forward = MethodType(convert_outputs_to_fp32(type(model).forward), model)
    assert from_model(model.bfloat16().train()).model_class is transformers.LlamaForCausalLM


def partly_frozen(folder):
    model = models.reference(folder)
    for part in (model.model.embed_tokens, model.model.layers[0], model.model.layers[2].mlp.up_proj):
        part.requires_grad_(False)
    return model


def moved(model, run):
    saved = models.reference(run / "model").state_dict()
    return {name for name, weight in model.named_parameters() if not torch.equal(saved[name], weight)}


def test_frozen_weights_stay_so_when_the_run_is_resumed_by_name(checkpoint, tmp_path):
    model, job = partly_frozen(checkpoint("llama")), JOB | {"output_dir": tmp_path, "weight_decay": 0.1}
    shardwise.train(**job, model=model)
    shardwise.train(**job | {"max_steps": 3}, model=checkpoint("llama"), resume=True)
    assert moved(model, tmp_path) == {name for name, weight in model.named_parameters() if weight.requires_grad}
    with pytest.raises(ShardwiseError, match=r"trained with model.embed_tokens.weight.* frozen"):
        shardwise.train(**job | {"max_steps": 4}, model=models.reference(checkpoint("llama")), resume=True)


def test_weights_can_be_frozen_on_resuming(checkpoint, tmp_path):
    shardwise.train(**JOB, model=checkpoint("llama"), output_dir=tmp_path)
    before, model = models.reference(tmp_path / "model"), partly_frozen(checkpoint("llama"))
    shardwise.train(**JOB | {"max_steps": 3}, model=model, output_dir=tmp_path, resume=True)
    assert moved(before, tmp_path) == {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
def test_every_trainer_trains_what_one_process_does_of_a_partly_frozen_model(checkpoint, tmp_path, strategy):
    job = JOB | oracle.SGD | {"model": partly_frozen(checkpoint("llama")), "max_steps": 3}
    shardwise.train(**job, output_dir=tmp_path / "alone")
    ranks = {"output_dir": tmp_path / "ranks", "processes": 2, "strategy": strategy}
    shardwise.train(**job | ranks | {"max_steps": 2})
    shardwise.train(**job | ranks, resume=True)
    assert moved(job["model"], tmp_path / "ranks") == moved(job["model"], tmp_path / "alone")
    oracle.assert_same_weights(*(models.reference(tmp_path / run / "model").state_dict() for run in ("ranks", "alone")))


@pytest.mark.slow
def test_offloading_trains_what_memory_does_of_a_partly_frozen_model(checkpoint, tmp_path):
    job = JOB | oracle.SGD | {"model": partly_frozen(checkpoint("llama"))}
    shardwise.train(**job, output_dir=tmp_path / "resident")
    with offloading.offloading([("disk",) * 3]):
        shardwise.train(**job, output_dir=tmp_path / "disk")
    oracle.assert_same_weights(
        *(models.reference(tmp_path / run / "model").state_dict() for run in ("disk", "resident"))
    )


def test_what_is_published_of_a_run_holds_no_path_but_the_adapters_base(checkpoint, tmp_path):
    tools = [{"type": "function", "function": {"name": "confidential", "parameters": {}}}]
    job = JOB | {"tokenizer": None, "lora_rank": 2, "tools": tools, "offload_folder": "confidential/scratch"}
    shardwise.train(**job, model=models.reference(checkpoint("llama")), output_dir=tmp_path)
    published = [path for name in ("model", "adapter") for path in (tmp_path / name).iterdir()]
    private = (b"confidential", str(tmp_path.parent).encode())
    assert [path.name for path in published if any(map(path.read_bytes().count, private))] == ["adapter_config.json"]


def test_lora_leaves_frozen_layers_alone_unless_all_are(checkpoint, tmp_path):
    model, lora = partly_frozen(checkpoint("llama")), JOB | {"lora_rank": 2, "lora_target_modules": "up_proj"}
    shardwise.train(**lora, model=model, output_dir=tmp_path / "some")
    assert moved(model, tmp_path / "some") == {f"model.layers.{at}.mlp.up_proj.weight" for at in (1, 3)}
    shardwise.train(**lora, model=model.requires_grad_(False), output_dir=tmp_path / "all")
    assert len(moved(model, tmp_path / "all")) == 4
    with pytest.raises(ShardwiseError, match="nothing to train"):
        shardwise.train(**JOB, model=model, output_dir=tmp_path / "none")


@pytest.mark.parametrize("edit", ["nothing", "weight", "config"])
def test_an_adapter_opens_on_files_only_if_they_hold_the_model_that_it_was_trained_on(checkpoint, tmp_path, edit):
    setting = {"rms_norm_eps": 0.1} if edit == "config" else {"use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"), **setting)
    if edit == "weight":
        model.model.layers[2].mlp.up_proj.weight.data[17, 3] += 1
    shardwise.train(**JOB, model=model, lora_rank=2, output_dir=tmp_path)
    if edit == "nothing":
        merged, apart = (shardwise.load(tmp_path / name).score(PAIR)[0].logprob for name in ("model", "adapter"))
        assert apart == pytest.approx(merged, abs=1e-4)
    else:
        with pytest.raises(ShardwiseError, match="names no base"):
            shardwise.load(tmp_path / "adapter")


def test_an_adapter_on_a_model_that_transformers_quantised_records_how(checkpoint, tmp_path):
    model = quantised.quantised(checkpoint("llama"), load_in_4bit=True, bnb_4bit_quant_type="fp4")
    shardwise.train(**JOB, model=model, lora_rank=2, output_dir=tmp_path)
    recorded = json.loads((tmp_path / "adapter/base_quantization.json").read_text())
    assert recorded["load_in_4bit"] and recorded["bnb_4bit_quant_type"] == "fp4"
    assert len(load_file(tmp_path / "adapter/adapter_model.safetensors")) == 2 * 7 * 4


@pytest.mark.parametrize("tied", [True, False])
def test_ties_are_the_models_own_whatever_its_config_says(tmp_path, tied):
    model = models.build("llama", tie_word_embeddings=not tied)
    embedding = model.model.embed_tokens.weight
    model.lm_head.weight = embedding if tied else torch.nn.Parameter(embedding.detach().clone())
    if tied:
        model.model.layers[1].mlp = model.model.layers[0].mlp
    shardwise.train(**JOB, model=model, output_dir=tmp_path)
    saved = models.reference(tmp_path / "model")
    assert torch.equal(saved.lm_head.weight, saved.model.embed_tokens.weight) == tied
    assert torch.equal(*(layer.mlp.up_proj.weight for layer in saved.model.layers[:2])) == tied
