"""LoRA on stacked experts and routers, against PEFT's `target_parameters`."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise
from shardwise import ShardwiseError
from shardwise.api.train import Run
from tests.layouts.training.test_distributed import assert_same_run, trainer_options
from tests.support import mixtures, models, oracle
from tests.support.layouts import DEVICE_LAYOUTS, options_for

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = {
    "qwen3_moe": [*EXPERTS, "gate.weight"],
    "gpt_oss": EXPERTS,
    "granitemoe": EXPERTS,
    "llama4_text": [*EXPERTS, "router.weight"],
    "jetmoe": ["mlp.input_linear.weight", "experts.output_linear.weight"],
}
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (at > 1)) for at, kind in enumerate(TARGETS)]
EXAMPLES = oracle.uneven_examples(False, (9, 20, 3))


def job(kind, **changes):
    lora = {"lora_rank": 3, "lora_alpha": 24, "lora_target_parameters": TARGETS[kind]}
    lora["lora_target_modules"] = "kv_proj" if kind == "jetmoe" else "q_proj"
    return {"model": mixtures.folder(kind), "data": EXAMPLES, "micro_batch_tokens": 20} | oracle.SGD | lora | changes


def assert_trains_as_peft(tmp_path, base, settings):
    """PEFT takes over after our first step, and so does a resumed run of ours."""
    first = shardwise.train(**settings | {"max_steps": 1}, output_dir=tmp_path / "run")
    model = peft.PeftModel.from_pretrained(base, first.output_dir / "adapter", is_trainable=True, torch_device="cpu")
    learned = {name: each for name, each in model.named_parameters() if "lora_B" in name}
    assert len(learned) == 2 * (1 + len(settings["lora_target_parameters"]))
    assert all(each.abs().max() > 0 for each in learned.values())
    run = shardwise.train(**settings | {"max_steps": 3}, output_dir=tmp_path / "run", resume=True)
    oracle.assert_run_matches(Run(run.output_dir, run.metrics[1:]), model, EXAMPLES)
    return run


@pytest.mark.parametrize("kind", KINDS)
def test_training_takes_pefts_steps(kind, tmp_path):
    assert_trains_as_peft(tmp_path, models.reference(mixtures.folder(kind)), job(kind))


@pytest.mark.parametrize(
    ("kind", "layout"), [("granitemoe", "half-on-disk"), pytest.param("gpt_oss", "resident", marks=pytest.mark.slow)]
)
def test_qlora_on_quantised_experts(kind, layout, tmp_path):
    from tests.support.quantised import NF4

    folder = mixtures.folder(kind)
    settings = job(kind, **NF4, **options_for(layout, folder), gradient_checkpointing=True)
    run = assert_trains_as_peft(tmp_path, mixtures.dequantised(folder, **NF4), settings)
    adapter = run.output_dir / "adapter"
    oracle.assert_scores_alike(shardwise.load(adapter), models.reference(run.output_dir / "model"))


def assert_trains_as_peft_on_devices(tmp_path, settings, layout):
    base = models.reference(settings["model"])
    assert_trains_as_peft(tmp_path, base, settings | options_for(layout, settings["model"], "sim:0", "sim:1"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", DEVICE_LAYOUTS)
def test_training_on_accelerators(simulator, tmp_path, layout):
    simulator(assert_trains_as_peft_on_devices, tmp_path, job("qwen3_moe"), layout)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["ddp", "fsdp", "zero3"])
def test_ranks_train_and_balance_as_one_process(trainer, tmp_path):
    if trainer == "zero3":
        pytest.importorskip("deepspeed")
    settings = job("qwen3_moe", router_aux_loss_coef=0.5, device="cpu")
    together = shardwise.train(
        **settings, **trainer_options(trainer, tmp_path), processes=2, output_dir=tmp_path / "two"
    )
    assert_same_run(together, shardwise.train(**settings, output_dir=tmp_path / "one"))


def made_by_peft(kind, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings)
    model = peft.get_peft_model(models.reference(mixtures.folder(kind)), config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("layout", ["resident", "disk"])
def test_pefts_adapter_loads_with_its_ranks_and_alphas(layout, tmp_path):
    # PEFT turns these names into parameters, and gives the joined gate and up projection twice the rank.
    model = made_by_peft("qwen3_moe", tmp_path, target_modules=["v_proj", "gate_proj", "up_proj", "down_proj"])
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_parameters"]
    oracle.assert_scores_alike(shardwise.load(tmp_path, **options_for(layout, mixtures.folder("qwen3_moe"))), model)


def test_an_adapter_from_before_experts_were_stacked_loads_as_in_peft(tmp_path):
    folder, shapes = mixtures.folder("qwen3_moe"), {"gate_proj": (24, 32), "up_proj": (24, 32), "down_proj": (32, 24)}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for number in range(16):
        for name, (outputs, inputs) in shapes.items():
            layer = f"base_model.model.model.layers.{number // 8}.mlp.experts.{number % 8}.{name}"
            tensors[f"{layer}.lora_A.weight"] = 0.2 * torch.randn(2, inputs, generator=generator)
            tensors[f"{layer}.lora_B.weight"] = 0.2 * torch.randn(outputs, 2, generator=generator)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, target_modules=list(shapes), base_model_name_or_path=str(folder)).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(models.reference(folder), tmp_path)
    oracle.assert_scores_alike(shardwise.load(tmp_path), model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda each: None, "has no matrices for"), (lambda each: each[:, 1:].contiguous(), "has another shape for")],
)
def test_a_damaged_adapter_is_refused(damage, message, tmp_path):
    made_by_peft("qwen3_moe", tmp_path, target_modules=[], target_parameters=EXPERTS)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    key = "base_model.model.model.layers.1.mlp.experts.lora_A.weight"
    save_file({name: each for name, each in (tensors | {key: damage(tensors[key])}).items() if each is not None}, path)
    with pytest.raises(ShardwiseError, match=f"{message} model.layers.1.mlp.experts.down_proj"):
        shardwise.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"lora_target_parameters": "experts.up_proj"},
            "lacks.* It has: experts.down_proj, experts.gate_up_proj, gate",
        ),
        ({"lora_target_parameters": "k_proj.weight"}, "neither a stack of experts nor"),
        ({"lora_target_parameters": "input_layernorm.weight"}, "neither a stack of experts nor"),
        ({"lora_modules_to_save": "gate"}, "another option trains model.layers.0.mlp.gate"),
        ({"lora_dropout": 0.1}, "both --lora-target-parameters and --lora-dropout"),
    ],
)
def test_what_cannot_be_adapted_is_refused(changes, message, tmp_path):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(**job("qwen3_moe", **changes), output_dir=tmp_path / "run")
