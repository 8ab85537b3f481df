"""What users have stored opens in every later release. The files in `version_1` must never change.

No weights are committed, so the tensors are written here with the safetensors library, as the format lays them out.
"""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch

import shardwise
from shardwise.options.recipes import train_options
from tests.support import models, oracle

STORED = Path(__file__).with_name("version_1")
CHECKPOINT = Path("run/checkpoints/step-000002")


def base_model():
    """With numbers that are the same on every machine, because the run holds a fingerprint of them."""
    model = models.build("gpt2", num_hidden_layers=2)
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) ** 2 % 61 - 30).view(parameter.shape) / 64
    return model


def step(model, optimizer):
    row = json.loads(Path("rows.jsonl").read_text())
    loss = model(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """The stored run's model and optimizer after its two steps, with its folder made whole."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    model = base_model()
    models.save(model, "base")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    step(model, optimizer), step(model, optimizer)
    weights = {name: each.data for name, each in model.named_parameters()}
    state = {f"{n}/{kind}": value for n, p in model.named_parameters() for kind, value in optimizer.state[p].items()}
    state["loss_scale"] = torch.tensor([1.0, 2.0], dtype=torch.float64)
    safetensors.torch.save_file(weights, CHECKPOINT / "model.safetensors")
    safetensors.torch.save_file(state, CHECKPOINT / "optimizer.state")
    models.byte_tokenizer().save_pretrained(CHECKPOINT)
    manifest = json.loads((CHECKPOINT / "checkpoint.json").read_text())
    manifest["files"] = {name: zlib.crc32((CHECKPOINT / name).read_bytes()) for name in manifest["files"]}
    (CHECKPOINT / "checkpoint.json").write_text(json.dumps(manifest))
    return model, optimizer


def test_a_run_folder_works_as_a_model(trained):
    oracle.assert_scores_alike(shardwise.load("run"), trained[0])


def test_a_run_folder_resumes_with_its_optimizer_and_metrics(trained):
    losses = [line["loss"] for line in shardwise.train(output_dir="run", resume=True, max_steps=4).metrics]
    stored = [json.loads(line)["loss"] for line in (STORED / "run/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx([*stored, step(*trained), step(*trained)], rel=1e-3)


def test_a_recipe_repeats_its_run(trained):
    stored = [json.loads(line)["loss"] for line in (STORED / "run/metrics.jsonl").read_text().splitlines()]
    assert train_options("run/recipe.yaml", {}).learning_rate == 0.01
    losses = [line["loss"] for line in shardwise.train("run/recipe.yaml", output_dir="again").metrics]
    assert losses == pytest.approx(stored, rel=1e-3)
