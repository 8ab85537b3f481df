"""Weights in more files than the process may have open."""

import json
import resource

import psutil
import pytest
import torch
from safetensors.torch import save_file

from shardwise import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.formats.safetensors_file import WEIGHTS, part_name


@pytest.fixture
def count():
    """Lowers the limit on open files, and gives a number of files that is above it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * psutil.Process().num_fds() + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    yield limit + 8
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_shards_than_open_files(count, tmp_path):
    index = {f"t{number}": f"{number:05}.safetensors" for number in range(count)}
    for number, (key, filename) in enumerate(index.items()):
        save_file({key: torch.full((2, 3), number + 1)}, tmp_path / filename)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    tensors = ModelFolder(str(tmp_path)).tensors()
    last = tensors[f"t{count - 1}"]
    last.read_ahead()
    assert [int(tensors[key].read()[0, 0]) for key in index] == list(range(1, count + 1))
    assert last.gather([1]).tolist() == [[count] * 3]

    save_file({"other": torch.zeros(9, 9)}, last.file.path)
    with pytest.raises(ShardwiseError, match="was overwritten"):
        last.read()
    last.file.path.unlink()
    with pytest.raises(ShardwiseError, match="cannot be opened again"):
        last.read()


def test_a_checkpoint_of_more_ranks_than_open_files(count, tmp_path):
    whole = torch.arange(count * 2.0).view(count, 2)
    for rank in range(count):
        name = part_name(WEIGHTS, rank, count)
        save_file({"w": whole[rank : rank + 1].clone()}, tmp_path / name, {"part": name, "save": "one"})
    found = ModelFolder(str(tmp_path)).tensors()["w"]
    assert torch.equal(found.read(), whole) and torch.equal(found.rows(0, count), whole)
