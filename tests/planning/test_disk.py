"""A plan for training counts its disk, and keeps its working files within their budget."""

import json

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError


def test_a_budget_for_the_disk_limits_the_working_file(checkpoint, tmp_path):
    offloaded = {"task": "train", "device_map": {"": "disk"}, "offload_folder": tmp_path}
    needed = shardwise.plan(checkpoint("gpt2"), **offloaded).disk.working_bytes
    with pytest.raises(ShardwiseError, match="on disk for this job, and the budget is 1 KiB") as refusal:
        shardwise.plan(checkpoint("gpt2"), **offloaded, max_memory={"disk": "1KiB"})
    assert not refusal.value.plan.fits
    plan = shardwise.plan(checkpoint("gpt2"), **offloaded, max_memory=refusal.value.fixes[-1].split()[1])
    assert 1024 < plan.disk.working_bytes <= needed


@pytest.mark.slow
def test_a_plan_that_needs_less_disk_is_taken_if_the_fastest_has_no_room(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    job = {"task": "train", "hardware": "1x24GiB", "device": "cpu", "max_length": 256}
    fastest = shardwise.plan(tmp_path, **job, max_memory="cpu=2GiB").disk.working_bytes
    limit = fastest - 2**26
    assert shardwise.plan(tmp_path, **job, max_memory=f"cpu=2GiB,disk={limit}").disk.working_bytes <= limit


def with_free(monkeypatch, size):
    monkeypatch.setattr("shardwise.machine.disks.free_disk_space", lambda _: size)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*/**/*") if file.is_file())


@pytest.fixture
def words(checkpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "Some words"}')
    return ["train", "--model", checkpoint("gpt2"), "--data", tmp_path / "rows.jsonl", "--output-dir", tmp_path / "run"]


@pytest.mark.parametrize("more", [["--optimizer", "adamw"], ["--lora-rank", 8, "--save-dtype", "float16"]])
def test_a_resident_plan_gives_the_disk_that_its_run_takes(command, words, tmp_path, more):
    planned = json.loads(command(*words, *more, "--dry-run", "--json")[1])["disk_bytes"]
    assert "A checkpoint is" in command(*words, *more)[2]
    assert planned == pytest.approx(size_of(tmp_path / "run"), rel=0.15)  # a tokenizer's size is estimated


def test_a_run_without_room_is_refused_with_what_would_fit(command, words, tmp_path, monkeypatch):
    with_free(monkeypatch, 200_000)
    status, output, said = command(*words, "--lora-rank", 2, "--dry-run", "--json")
    assert (status, json.loads(output)["fits"]) == (2, False)
    assert "With --save-dtype float16 it needs" in said and "--save-total-limit" not in said
    assert said.splitlines()[-1].endswith("--no-merge")
    assert command(*words, "--lora-rank", 2)[0] == 2 and not (tmp_path / "run").exists()
    assert command(*words, "--lora-rank", 2, "--no-merge")[0] == 0


def test_plan_refuses_only_if_no_run_would_have_room(checkpoint, monkeypatch):
    plan = shardwise.plan(checkpoint("gpt2"), task="train")
    assert plan.disk_bytes == 3 * plan.disk.checkpoint_bytes == pytest.approx(36 * plan.parameters, rel=0.06)
    with_free(monkeypatch, 18 * plan.parameters)
    assert "several checkpoints would be refused" in shardwise.plan(checkpoint("gpt2"), task="train").notes[-1]
    with_free(monkeypatch, 16 * plan.parameters)
    with pytest.raises(ShardwiseError, match="for checkpoints and the result") as refusal:
        shardwise.plan(checkpoint("gpt2"), task="train")
    assert refusal.value.fixes == ("--save-dtype float16", "--save-steps 0")
    assert shardwise.plan(checkpoint("gpt2"), task="train", save_steps=0).fits


def test_a_plan_counts_no_merge_on_a_base_whose_config_says_that_it_is_packed(tmp_path):
    packed = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    transformers.GPT2Config(n_layer=1, quantization_config=packed).save_pretrained(tmp_path)
    plain, merged = (shardwise.plan(tmp_path, task="train", lora_rank=1, merge=merge) for merge in (None, True))
    assert plain.disk_bytes < plain.parameters < merged.disk_bytes / 4
