"""An adapter opens on the base that it was trained on: the same commit, quantised in the same way."""

import json
import shutil

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError
from shardwise.api.opening import open_related
from shardwise.harness import ShardwiseLM
from shardwise.model.quantise import format_in
from shardwise.options.model import ModelOptions
from tests.support import mixtures, models, oracle
from tests.support.hub import NAME, mock_hub
from tests.support.quantised import NF4, quantised

pytestmark = pytest.mark.shallow

JOB = oracle.SGD | {"data": [{"text": "Some words."}], "lora_rank": 2}


def logprob(model, **options):
    return shardwise.load(model, **options).score([("Some", " words.")])[0].logprob


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    folder, fp4 = tmp_path_factory.mktemp("qlora"), {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    return shardwise.train(**JOB, **fp4, model=checkpoint("llama"), output_dir=folder).output_dir


@pytest.fixture(scope="module")
def trained(run):
    return pytest.approx(logprob(run / "model"), abs=1e-3)


def test_a_push_to_the_base_does_not_change_an_adapter(checkpoint, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        commit = hub.push(checkpoint("llama"))
        run = shardwise.train(**JOB, model=NAME, output_dir=tmp_path / "run").output_dir
        built = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        third = shardwise.train(**JOB, model=built, output_dir=tmp_path / "third").output_dir
        hub.push(models.save(models.build("llama", rms_norm_eps=0.5), tmp_path / "later"))
        assert logprob(run / "adapter") == pytest.approx(logprob(run / "model"), abs=1e-4)
        second = shardwise.train(**JOB, model=NAME, lora_init=run, output_dir=tmp_path / "second").output_dir
    for later in (second, third):
        assert json.loads((later / "adapter/adapter_config.json").read_text())["revision"] == commit


def test_only_what_is_given_overrides_the_recorded_quantisation(run, trained):
    adapter = run / "adapter"
    assert logprob(adapter) == trained and logprob(adapter, load_in_4bit=True) == trained
    assert logprob(adapter, load_in_4bit=False) != trained
    assert logprob(adapter, load_in_4bit=True, bnb_4bit_quant_type="nf4") != trained


def test_an_export_is_of_the_model_as_trained_unless_told_otherwise(run, trained, command, tmp_path):
    command("export", run / "adapter", tmp_path / "same")
    command("export", run / "adapter", tmp_path / "other", "--no-load-in-4bit")
    assert logprob(tmp_path / "same") == trained and logprob(tmp_path / "other") != trained


def test_teachers_plans_and_the_harness_quantise_the_base_too(run, checkpoint):
    teacher, _ = open_related(run / "adapter", "--teacher-model", models.byte_tokenizer(), ModelOptions())
    harness = ShardwiseLM(str(checkpoint("llama")), peft=str(run / "adapter"))
    assert format_in(teacher) == format_in(harness._session.spec) == "4-bit"
    plans = (shardwise.plan(run / "adapter", **told) for told in ({}, {"load_in_4bit": False}))
    packed, wide = (plan.memory_by_use["cpu"]["weights"] for plan in plans)
    assert packed < wide


@pytest.mark.parametrize("how", ["in full", pytest.param("lora_init", marks=pytest.mark.slow)])
def test_training_goes_on_from_the_model_as_trained(run, trained, checkpoint, tmp_path, how):
    start = {"model": run / "adapter", "lora_rank": 0}
    if how == "lora_init":
        start = {"model": checkpoint("llama"), "lora_init": run}
    job = JOB | start | {"learning_rate": 0, "max_steps": 1, "output_dir": tmp_path}
    shardwise.train(**job)
    shardwise.train(**job | {"max_steps": 2}, resume=True)
    assert logprob(tmp_path / "model") == trained


@pytest.mark.parametrize("recorded", [{}, {"quantize_experts": False}])
def test_an_adapter_that_was_trained_with_wide_experts_keeps_them(tmp_path, recorded):
    job = JOB | NF4 | {"model": mixtures.folder("qwen3_moe"), "quantize_experts": False, "max_steps": 1}
    shardwise.train(**job, output_dir=tmp_path)
    (tmp_path / "adapter/base_quantization.json").write_text(json.dumps({"format_version": 1, **NF4, **recorded}))
    assert logprob(tmp_path / "adapter", **NF4) == pytest.approx(logprob(tmp_path / "model"), abs=1e-3)


def test_on_a_packed_checkpoint_only_the_adapter_is_saved_unless_a_merge_is_asked_for(checkpoint, tmp_path):
    job = JOB | {"model": models.save(quantised(checkpoint("llama"), **NF4), tmp_path / "base")}
    run = shardwise.train(**job, output_dir=tmp_path / "run").output_dir
    assert not (run / "model").exists()
    before = logprob(run)
    shardwise.train(**job, output_dir=run, resume=True, merge=True)
    assert logprob(run / "model") == pytest.approx(before, abs=1e-3)


def test_quantising_a_qlora_run_keeps_its_update(run, trained, caplog, tmp_path):
    assert logprob(run, load_in_4bit=True) == trained
    logprob(run / "model", load_in_4bit=True)
    assert "can round its update away" in caplog.text
    with pytest.raises(ShardwiseError, match="Give --lora-init"):
        shardwise.train(**JOB, model=run, load_in_4bit=True, output_dir=tmp_path)


def test_a_local_base_may_be_saved_again_but_not_changed(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    adapter = shardwise.train(**JOB, model=base, output_dir=tmp_path / "run").output_dir / "adapter"
    wanted, model = logprob(adapter), models.reference(checkpoint("llama"))
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="20KB")
    assert logprob(adapter) == wanted
    model.model.layers[1].mlp.up_proj.weight.data *= 2
    model.save_pretrained(base, max_shard_size="20KB")
    with pytest.raises(ShardwiseError, match="other weights than"):
        logprob(adapter)
    with pytest.raises(ShardwiseError, match="other weights than"):
        shardwise.train(**JOB, lora_init=adapter, output_dir=tmp_path / "second")
    (adapter / "base_weights.json").unlink()
    assert logprob(adapter) != wanted
