"""The dtype that each tensor is saved in, the size of the result, and the room for it."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import shardwise
from shardwise.machine import disks
from shardwise.model.lora.adding import result_bytes
from shardwise.tasks.training.tuning import Tuning
from tests.support import mixtures, models, oracle

ROWS = [{"text": "words"}]
BIAS = "model.layers.3.mlp.gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """A bfloat16 mixture whose routers' bias is float32, as DeepSeek publishes it."""
    model = models.build("deepseek-v3").bfloat16()
    model.model.layers[3].mlp.gate.e_score_correction_bias = torch.tensor([7.001, 7.002, 7.003, 7.004])
    return models.save(model, tmp_path_factory.mktemp("half"))


def saved(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())["dtype"]


def test_an_export_that_changes_nothing_keeps_every_dtype(half, command, tmp_path):
    assert "in bfloat16" in command("export", half, tmp_path)[1]
    (before, _), (after, declared) = saved(half), saved(tmp_path)
    assert declared == "bfloat16"
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_spares_what_transformers_holds_in_float32(half, command, tmp_path, dtype):
    command("export", half, tmp_path, "--save-dtype", dtype)
    weights, declared = saved(tmp_path)
    torch.testing.assert_close(weights.pop(BIAS), saved(half)[0][BIAS], rtol=0, atol=0)
    others = {str(each.dtype) for key, each in weights.items() if ".gate." not in key}
    assert others == {f"torch.{declared}"} == {f"torch.{dtype}"}


def test_a_merge_widens_only_what_it_changes_and_the_plan_counts_that(tmp_path):
    base = mixtures.folder("qwen3_moe", torch.bfloat16)
    targets = {"lora_target_modules": "q_proj", "lora_target_parameters": "experts.down_proj"}
    with mock.patch.object(Tuning, "spec", autospec=True, side_effect=Tuning.spec) as asked:
        shardwise.train(model=base, data=ROWS, output_dir=tmp_path, lora_rank=2, **targets, **oracle.SGD)
    weights, declared = saved(tmp_path / "model")
    wide = {key for key, each in weights.items() if each.dtype == torch.float32}
    assert declared == "float32" and wide == {key for key in weights if "q_proj" in key or "down_proj" in key}
    tensors = [*weights.values(), *load_file(tmp_path / "adapter/adapter_model.safetensors").values()]
    counted = result_bytes(Tuning.spec(*asked.call_args.args), None, model=True)
    assert counted == sum(each.nbytes for each in tensors)


def test_an_export_without_room_is_refused_with_smaller_choices(checkpoint, command, tmp_path):
    shardwise.train(model=checkpoint("gpt2"), data=ROWS, output_dir=tmp_path / "run", lora_rank=2, **oracle.SGD)
    size = sum(each.nbytes for each in saved(tmp_path / "run/model")[0].values())
    export = ("export", tmp_path / "run/adapter", tmp_path / "out")
    with mock.patch.object(disks, "free_disk_space", return_value=size - 1):
        status, _, errors = command(*export)
        assert status == 2 and "--save-dtype" in errors and "--no-merge" in errors and not (tmp_path / "out").exists()
        status, _, errors = command(*export, "--save-dtype", "bfloat16")
    assert status == 0 and "--save-dtype float16 is as small" in errors


def test_of_files_that_are_named_like_a_licence_only_licences_are_copied(command, tmp_path):
    base = models.save(models.build("gpt2"), tmp_path / "base")
    public = {"LICENSE", "Licence.md", "LICENSE-MODEL", "MODEL_LICENSE.txt", "NOTICE", "USE_POLICY.md"}
    private = {"LICENSE_KEY.txt", "license.key", "licensees.csv", "NOTICE_to_staff.txt", "LICENSE.jsonl"}
    for name in public | private:
        (base / name).write_text("text")
    command("export", base, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} & (public | private) == public
