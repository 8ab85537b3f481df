import json
import shutil

import huggingface_hub
import peft
import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.api.opening import open_model
from shardwise.formats.folder import ModelFolder
from shardwise.formats.hub import Repository
from shardwise.model.lora.adding import add_lora
from shardwise.model.resolve import resolve
from shardwise.options.model import ModelOptions
from shardwise.options.training import TrainOptions
from shardwise.tasks.training.saving import Saver
from tests.support import models, oracle

EMBEDDING = "transformer.wte.weight"


def spec_of(name):
    return resolve(ModelFolder(str(name)), False)[0]


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts folders' files in an empty hub cache, with the network off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add(name, folder, without=()):
        repository, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        return shutil.copytree(folder, repository / "snapshots" / commit, ignore=shutil.ignore_patterns(*without))

    return add


def test_a_run_that_was_extended_and_interrupted_gives_its_newest_weights(checkpoint, tmp_path, monkeypatch, caplog):
    options = oracle.SGD | {"model": checkpoint("gpt2"), "data": [{"text": "words"}], "output_dir": tmp_path}
    shardwise.train(**options | {"max_steps": 1, "save_steps": 1})
    earlier = spec_of(tmp_path).sources[EMBEDDING].read()
    assert "not finished" not in caplog.text

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Saver, "result", interrupt)
    with pytest.raises(KeyboardInterrupt):
        shardwise.train(**options | {"max_steps": 2, "save_steps": 1, "resume": True})
    newest = spec_of(tmp_path / "checkpoints/step-000002").sources[EMBEDDING].read()
    assert torch.equal(spec_of(tmp_path).sources[EMBEDDING].read(), newest) and not torch.equal(newest, earlier)
    assert "not finished" in caplog.text and "step-000002" in caplog.text


def test_a_hub_adapter_may_have_a_config_and_a_merged_model_an_adapter(checkpoint, hub, tmp_path):
    base = checkpoint("llama")
    peft.get_peft_model(models.reference(base), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    shutil.copy(base / "config.json", tmp_path / "adapter")
    hub("some/adapter", tmp_path / "adapter")
    shutil.copy(base / "model.safetensors", hub("some/merged", tmp_path / "adapter"))
    for name, read in (("some/adapter", ["some/adapter", str(base)]), ("some/merged", ["some/merged"])):
        assert [folder.name for folder in resolve(ModelFolder(name), False)[1]] == read


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors"])
def test_offline_the_hub_is_blamed_for_what_is_not_cached(checkpoint, hub, missing):
    hub("some/model", checkpoint("gpt2"), without=[missing])
    with pytest.raises(ShardwiseError, match=f"its {missing} is not in the cache, and the hub cannot be reached"):
        spec_of("some/model")


@pytest.mark.parametrize("job", ["generate", "train", "export"])
def test_a_dry_run_downloads_no_weights(checkpoint, hub, command, tmp_path, monkeypatch, job):
    hub("some/model", checkpoint("gpt2"), without=["model.safetensors"])
    asked, fetch = [], Repository.file
    monkeypatch.setattr(Repository, "file", lambda *what: asked.append(what[1]) or fetch(*what))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]  # it adds tokens
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    arguments = {
        "generate": ["some/model", "Hi"],
        "train": ["--model", "some/model", "--data", tmp_path / "chat.jsonl", "--output-dir", tmp_path / "run"],
        "export": ["some/model", tmp_path / "out"],
    }
    status, output, errors = command(job, *arguments[job], "--dry-run", "--json")
    assert status == 0 and "from its config alone" in errors
    assert json.loads(output)["parameters"] == models.build("gpt2").num_parameters()
    assert not [name for name in asked if "model." in name]


def test_a_hub_models_files_all_come_from_the_commit_of_the_first(checkpoint, hub):
    snapshot, folder = hub("some/model", checkpoint("gpt2")), ModelFolder("some/model")
    assert folder.find("config.json").parent == snapshot
    shutil.copytree(snapshot, snapshot.with_name("1" * 40))
    (snapshot.parents[1] / "refs/main").write_text("1" * 40)
    assert folder.find("model.safetensors").parent == snapshot


def test_a_dry_run_reads_the_cached_files_if_all_are_there(hub, tmp_path):
    cached = hub("some/model", models.save(models.build("gpt2"), tmp_path / "model", max_shard_size="100KB"))
    assert open_model("some/model", ModelOptions(), dry_run=True).spec.has_numbers
    next(cached.glob("model-00002-*")).unlink()
    assert not open_model("some/model", ModelOptions(), dry_run=True).spec.has_numbers


def test_the_home_folder_is_expanded_for_plans_and_tokenizers(checkpoint, monkeypatch):
    folder = checkpoint("gpt2")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert shardwise.plan(f"~/{folder.name}").parameters == models.build("gpt2").num_parameters()
    assert len(open_model(folder, ModelOptions(tokenizer=f"~/{folder.name}")).tokenizer) == 258


def test_no_optional_key_of_a_models_files_is_needed(tmp_path):
    folder = models.save(models.build("gpt2"), tmp_path, max_shard_size="100KB")
    needed = ("model_type", "vocab_size", "n_embd", "n_layer", "n_head", "n_positions")
    edit_json(folder / "config.json", lambda config: {key: config[key] for key in needed})
    edit_json(folder / "model.safetensors.index.json", lambda index: {"weight_map": index["weight_map"]})
    (folder / "generation_config.json").write_text("{}")
    expected = models.build("gpt2", eos_token_id=269)
    oracle.assert_generates_alike(shardwise.load(folder, device="cpu"), expected, ["Hi"], max_new_tokens=4)


def test_the_weight_file_that_a_config_names_is_the_one_read(checkpoint, tmp_path):
    folder = models.save(models.build("gpt2").half(), tmp_path)
    shutil.copy(checkpoint("gpt2") / "model.safetensors", folder / "wide.safetensors")
    edit_json(folder / "config.json", lambda config: config | {"transformers_weights": "wide.safetensors"})
    assert torch.equal(spec_of(folder).sources[EMBEDDING].read(), models.reference(folder).get_parameter(EMBEDDING))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"quantization_config": {"bits": 4, "group_size": 64}}, "names no quant_method"),
        ("model.safetensors.index.json", {"weight_map": None}, "damaged"),
        ("generation_config.json", {"token_healing": True}, "sets token_healing"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, file, changes, message):
    folder = models.save(models.build("gpt2"), tmp_path, max_shard_size="100KB")
    edit_json(folder / file, lambda settings: settings | changes)
    with pytest.raises(ShardwiseError, match=message):
        shardwise.load(folder, device="cpu").generate("Hi")


def test_a_rank_beyond_every_layers_is_refused_and_any_other_allocates_nothing(checkpoint, tmp_path):
    folder, message = checkpoint("gpt2"), "--lora-rank is 2000, and no layer that it adapts has a rank above 32"
    with pytest.raises(ShardwiseError, match=message):
        shardwise.plan(folder, task="train", lora_rank=2000)
    with pytest.raises(ShardwiseError, match=message):
        shardwise.train(model=folder, data=[{"text": "words"}], output_dir=tmp_path, lora_rank=2000)
    lora = add_lora(spec_of(folder), TrainOptions(lora_rank=1024, lora_alpha=1))
    assert all(parameter.is_meta for parameter in lora.spec.skeleton().parameters())


def test_quantising_nothing_is_said(checkpoint, command, tmp_path):
    status, output, errors = command("export", checkpoint("falcon-alibi"), tmp_path, "--load-in-4bit")
    assert status == 0 and output.endswith("in float32.\n")
    assert "--load-in-4bit quantises nothing" in errors and "no plain linear layer" in errors
