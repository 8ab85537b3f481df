"""A file that has its full size and ends in zeros is refused, unless those zeros belong there."""

import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

from shardwise import ShardwiseError
from shardwise.formats.folder import ModelFolder, read_weight_file
from shardwise.model.resolve import resolve
from tests.support import gguf_files, models


def interrupt(path, missing):
    size = path.stat().st_size
    os.truncate(path, size - (int(size * missing) if missing < 1 else missing))
    os.truncate(path, size)


def opened(path):
    return resolve(ModelFolder(str(path)), False)[0]


@pytest.fixture(scope="module")
def originals(checkpoint, tmp_path_factory):
    """By kind of download, a model's name and the file that is to be cut."""
    root, base = tmp_path_factory.mktemp("originals"), checkpoint("llama")
    shutil.copytree(base, root / "whole")
    models.save(models.build("llama"), root / "shards", max_shard_size="80KB")
    shutil.copytree(base, root / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    state = dict(sorted(models.build("llama").state_dict().items()))
    # This format orders storages by their addresses, so one storage keeps the file the same in every run.
    parts = torch.cat([each.flatten() for each in state.values()]).split([each.numel() for each in state.values()])
    state = {key: part.view(each.shape) for (key, each), part in zip(state.items(), parts, strict=True)}
    torch.save(state, root / "old/pytorch_model.bin", _use_new_zipfile_serialization=False)
    gguf_files.write(root / "model.gguf", *gguf_files.contents("llama", "Q8_0")[1:])
    for name, fresh in (("adapter", False), ("fresh", True)):
        settings = peft.LoraConfig(init_lora_weights=fresh)
        peft.get_peft_model(models.reference(base), settings).save_pretrained(root / name)
    return root


@pytest.mark.parametrize("missing", [0.5, 0.1, 4096, 3001])
@pytest.mark.parametrize(
    "pattern",
    ["whole/model.safetensors", "shards/model-00002-*", "old/*.bin", "model.gguf", "adapter/*.safetensors"],
)
def test_an_interrupted_download_is_refused_by_name(originals, tmp_path, pattern, missing):
    root = shutil.copytree(originals, tmp_path / "copy")
    interrupt(path := next(root.glob(pattern)), missing)
    with pytest.raises(ShardwiseError, match=f"{path.name} is truncated or damaged"):
        opened(root / pattern.partition("/")[0])


@pytest.mark.parametrize("pattern", ["whole/model.safetensors", "model.gguf", "adapter/*.safetensors"])
def test_a_download_in_several_parts_is_refused_though_its_last_part_arrived(originals, tmp_path, pattern):
    root = shutil.copytree(originals, tmp_path / "copy")
    size = (path := next(root.glob(pattern))).stat().st_size
    with path.open("r+b") as stream:
        stream.seek(size * 2 // 5)
        stream.write(bytes(size // 2))
    with pytest.raises(ShardwiseError, match=f"{path.name} is truncated or damaged"):
        opened(root / pattern.partition("/")[0])


def test_a_fresh_adapter_loads(originals):
    key = "model.layers.3.self_attn.v_proj.weight"
    assert torch.equal(opened(originals / "fresh").sources[key].read(), opened(originals / "whole").sources[key].read())


def padded(rows, columns):
    return torch.nn.functional.pad(torch.ones(40, 64), (0, columns, 0, rows))


@pytest.mark.parametrize(
    "last",
    [
        {"lm_head.weight": padded(500, 0)},
        {"model.embed_tokens.weight": padded(24, 32), "model.norm.weight": torch.zeros(96)},
        {"layers.0.mlp.down_proj.weight": padded(0, 64)},
        {"layers.0.mlp.down_proj.weight": torch.zeros(8, 64), "layers.0.mlp.up_proj.bias": torch.zeros(5000)},
        {"layers.0.v_proj.weight": torch.eye(64).flip(0)},
        {"layers.0.v_proj.lora_A.weight/exp_avg": torch.zeros(8, 64)},
    ],
    ids=["rows", "both and a norm", "columns", "a new block", "sparse", "optimizer"],
)
@pytest.mark.parametrize("after", [{}, {"z.weight": torch.ones(4, 64)}], ids=["at the end", "inside"])
def test_zeros_that_belong_there_are_read(tmp_path, last, after):
    save_file({"a.weight": torch.ones(4, 64)} | last | after, tmp_path / "model.safetensors")
    found = read_weight_file(tmp_path / "model.safetensors")
    assert all(torch.equal(found[key].read(), tensor) for key, tensor in last.items())
