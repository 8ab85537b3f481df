"""Quantised folders and adapters, to and from transformers and PEFT."""

import json
import re
import sys
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch

import shardwise
from shardwise import ShardwiseError
from tests.support import models, oracle
from tests.support.quantised import NF4, SCHEMES, dequantised, quantised

pytestmark = pytest.mark.shallow


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


@pytest.mark.parametrize("scheme", [*SCHEMES, "stored-as-bfloat16"])
@pytest.mark.parametrize("family", ["gpt2", "neox", "t5"])
@pytest.mark.covering
def test_a_folder_that_transformers_saved_runs_here(checkpoint, family, scheme, tmp_path):
    packed = quantised(checkpoint(family), **SCHEMES.get(scheme, NF4 | {"bnb_4bit_quant_storage": "bfloat16"}))
    expected = dequantised(checkpoint(family), packed)
    models.save(packed, tmp_path)
    within = {"tolerance": 2e-3} if scheme == "int8" else {}  # of a sum, with inputs in 16 bits
    for model, options in ((tmp_path, {}), (tmp_path, {"device_map": {"": "disk"}}), (packed, {})):
        tokenizer = models.byte_tokenizer() if model is packed else None
        lm = shardwise.load(model, tokenizer=tokenizer, device="cpu", **options)
        oracle.assert_scores_alike(lm, expected, **within)


def assert_split_scores_alike(folder, expected):
    device_map = {"": "sim:0", "transformer.h.2": "sim:1", "transformer.h.3": "disk"}
    oracle.assert_scores_alike(shardwise.load(folder, device_map=device_map), models.reference(expected))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_can_be_split(simulator, checkpoint, scheme, tmp_path):
    folder = checkpoint("gpt2", shallow=False)
    packed = quantised(folder, **SCHEMES[scheme])
    expected = models.save(dequantised(folder, packed), tmp_path / "expected")
    simulator(assert_split_scores_alike, models.save(packed, tmp_path / "packed"), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["gpt2", "neox", "t5"])
@pytest.mark.covering
def test_a_folder_saved_here_runs_in_transformers(command, checkpoint, family, scheme, tmp_path):
    folder = checkpoint(family)
    assert command("export", folder, tmp_path / "out", *flags(SCHEMES[scheme]))[0] == 0
    found, expected = quantised(tmp_path / "out"), quantised(folder, **SCHEMES[scheme])
    oracle.assert_same_weights(dequantised(folder, found).state_dict(), dequantised(folder, expected).state_dict())
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "labels": torch.tensor([[5, 6, 7]])}
    assert found(**inputs).loss.item() == pytest.approx(expected(**inputs).loss.item(), rel=1e-4)


@pytest.fixture(scope="module")
def settings(checkpoint):
    data = oracle.uneven_examples(encoder_decoder=False)
    return {"model": checkpoint("gpt2"), "data": data, "lora_rank": 4, "load_in_4bit": True, **oracle.SGD}


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return shardwise.train(**settings, save_steps=1, output_dir=tmp_path_factory.mktemp("qlora") / "run").output_dir


def test_the_adapter_gives_in_plain_peft_what_it_gives_here(run, settings, caplog):
    model = peft.PeftModel.from_pretrained(quantised(settings["model"], **NF4), run / "adapter")
    ids = torch.tensor([oracle.encode("The sky is blue")])
    expected = -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    for lm in (shardwise.load(run / "adapter"), shardwise.load(run / "model")):
        assert lm.score([("T", "he sky is blue")])[0].logprob == pytest.approx(expected, abs=5e-4)
        assert "was trained with" not in caplog.text
    assert (
        abs(shardwise.load(run / "adapter", load_in_4bit=False).score([("T", "he sky is blue")])[0].logprob - expected)
        > 2e-3
    )
    assert "was trained with --load-in-4bit" in caplog.text


def test_resuming_gives_the_same_adapter_and_reports_the_merge(run, settings, tmp_path, caplog):
    shardwise.train(**settings, resume_from_checkpoint=min((run / "checkpoints").iterdir()), output_dir=tmp_path)
    found, expected = (
        safetensors.torch.load_file(each / "adapter/adapter_model.safetensors") for each in (tmp_path, run)
    )
    oracle.assert_same_weights(found, expected, tolerance=0)
    assert "merged into the dequantised weights of its 4-bit base" in caplog.text
    assert abs(float(re.search(r"(\S+) apart", caplog.text)[1])) < 1e-4
    with pytest.raises(ShardwiseError, match="--load-in-4bit was True and is now False"):
        shardwise.train(**settings | {"load_in_4bit": False}, resume=True, output_dir=tmp_path)


@pytest.mark.parametrize("extra", [["--no-load-in-4bit"], ["--load-in-4bit"]])
def test_export_says_what_it_merged_into_and_what_that_cost(command, run, tmp_path, extra):
    status, _, errors = command("export", run / "adapter", tmp_path / "out", *extra)
    assert status == 0 and "merged into its base's unquantised weights" in errors
    assert ("quantised to 4 bits" in errors) == (extra == ["--load-in-4bit"])
    assert abs(float(re.search(r"(\S+) apart", errors)[1])) > 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rank": 0}, "cannot be trained themselves"),
        ({"load_in_8bit": True}, "exclude each other"),
        ({"strategy": "deepspeed"}, "cannot hold a quantised base"),
        ({"dtype": "float32", "bnb_4bit_compute_dtype": torch.bfloat16}, "disagree"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, changes, message, tmp_path):
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(**settings | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_other_formats_and_damaged_ones_are_refused_by_name(checkpoint, tmp_path):
    folder = models.save(quantised(checkpoint("gpt2"), **NF4), tmp_path / "packed")
    with pytest.raises(ShardwiseError, match="has 4-bit weights"):
        shardwise.load(folder, load_in_8bit=True)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    key = "transformer.h.1.mlp.c_fc.weight"
    state = tensors[state_key := f"{key}.quant_state.bitsandbytes__nf4"].numpy().tobytes()
    for message, change in {
        "its blocksize is 48": {state_key: torch.tensor([*state.replace(b'ize": 64', b'ize": 48')], dtype=torch.uint8)},
        r"values have the shape \[8\]": {f"{key}.quant_map": torch.ones(8)},
    }.items():
        safetensors.torch.save_file(tensors | change, folder / "model.safetensors")
        with pytest.raises(ShardwiseError, match=message):
            shardwise.load(folder)
    del tensors[f"{key}.absmax"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ShardwiseError, match=r"lacks 'transformer.h.1.mlp.c_fc.weight.absmax'"):
        shardwise.load(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    with pytest.raises(ShardwiseError, match=r"(?s)HQQ.*--load-in-4bit"):
        shardwise.load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "device": "cuda:0"},
    ],
)
def test_without_bitsandbytes_the_extra_is_named(checkpoint, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(ShardwiseError, match="'bitsandbytes' extra"):
        shardwise.load(checkpoint("gpt2"), **options)


def test_four_bits_on_a_cpu_need_no_bitsandbytes(checkpoint, monkeypatch):
    folder = checkpoint("gpt2")
    model = dequantised(folder, quantised(folder, **NF4))
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    oracle.assert_scores_alike(shardwise.load(folder, load_in_4bit=True, device="cpu"), model)


def test_the_forecast_counts_four_bits_and_only_offers_them(tmp_path):
    import transformers

    cerebras_13b = transformers.GPT2Config(
        n_embd=5120, n_layer=40, n_head=40, n_positions=2048, activation_function="gelu"
    )
    cerebras_13b.save_pretrained(tmp_path)
    job = {"task": "train", "lora_rank": 16, "max_length": 2048, "hardware": "1x24GiB"}
    wide, packed = shardwise.plan(tmp_path, **job), shardwise.plan(tmp_path, **job, load_in_4bit=True)
    assert (wide.strategy, packed.strategy) == ("streamed", "resident")
    assert "--load-in-4bit" in wide.notes[0]
    assert packed.memory_by_use["cuda:0"]["weights"] == pytest.approx(12.58e9 * 4.5 / 8 + 0.32e9 * 4, rel=0.02)
    with pytest.raises(ShardwiseError, match="--lora-rank 16 --load-in-4bit"):
        shardwise.plan(
            tmp_path, **job | {"lora_rank": 0, "hardware": "2x24GiB"}, processes=2, max_memory={"cpu": "32GiB"}
        )


def test_what_is_trained_in_full_or_left_out_keeps_its_update(command, settings, tmp_path, caplog):
    job = settings | {"lora_modules_to_save": "c_fc", "lora_alpha": 64}
    run = shardwise.train(**job, output_dir=tmp_path / "run").output_dir
    oracle.assert_scores_alike(shardwise.load(run / "adapter", load_in_4bit=True), models.reference(run / "model"))
    shardwise.load(run / "adapter", load_in_4bit=True, llm_int8_skip_modules="c_attn")
    assert "was trained with" in caplog.text

    stored = models.save(quantised(settings["model"], **SCHEMES["fp4-double"]), tmp_path / "stored")
    run = shardwise.train(**settings | {"model": stored, "merge": True}, output_dir=tmp_path / "second").output_dir
    status, _, errors = command(
        "export", run / "adapter", tmp_path / "out", "--load-in-4bit", "--llm-int8-skip-modules", "c_attn"
    )
    found, expected = (
        each.transformer.h[0].attn.c_attn for each in (quantised(tmp_path / "out"), models.reference(run / "model"))
    )
    assert (status, "was trained with" in errors) == (0, False)
    assert torch.equal(found.weight, expected.weight)


def test_verify_and_the_harness_take_a_quantised_model(command, run, settings):
    assert command("verify", run / "adapter", "--load-in-4bit")[0] == 0
    lm = shardwise.harness.ShardwiseLM(settings["model"], peft=str(run / "adapter"), load_in_4bit=True)
    [(found, _)] = lm.loglikelihood([SimpleNamespace(args=("The sky is", " blue"))])
    assert found == pytest.approx(oracle.logprob(models.reference(run / "model"), "The sky is", " blue"), abs=5e-4)
