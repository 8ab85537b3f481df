import faulthandler
import os
import resource
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import save_file

import shardwise
from shardwise import ShardwiseError
from shardwise.formats.folder import read_weight_file
from shardwise.formats.safetensors_file import write_safetensors
from shardwise.machine.process import process_settings
from shardwise.weights.derived import PlusProduct, WithRows
from tests.support import models, patches

ON_DISK = {"device": "cpu", "device_map": {"": "disk"}}
CHANGED = r"model\.safetensors was overwritten or truncated"


def overwrite(path):
    with path.open("r+b") as stream:
        stream.seek(-64, os.SEEK_END)
        stream.write(bytes(64))


@pytest.fixture
def weights(tmp_path):
    path = models.save(models.build("gpt2", num_hidden_layers=1), tmp_path / "base") / "model.safetensors"
    os.utime(path, (1, 1))  # so that a write within the clock's resolution still shows
    return path


@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 0)])
def test_a_file_that_changes_under_a_stream_is_named(weights, change):
    stream = shardwise.load(weights.parent, **ON_DISK).stream("Hi", min_new_tokens=20, max_new_tokens=20)
    next(stream)
    change(weights)
    with pytest.raises(ShardwiseError, match=CHANGED):
        list(stream)


def test_a_write_during_the_last_tile_of_a_pass_is_noticed(weights):
    lm = shardwise.load(weights.parent, **ON_DISK)
    lm._session.root.model.register_forward_hook(lambda *_: overwrite(weights))
    with pytest.raises(ShardwiseError, match=CHANGED):
        lm.generate("Hi", max_new_tokens=1)


def test_nothing_is_merged_onto_a_base_that_was_overwritten(weights, tmp_path):
    base = read_weight_file(weights)["transformer.wte.weight"]
    overwrite(weights)
    with pytest.raises(ShardwiseError, match=CHANGED):
        write_safetensors(tmp_path / "merged", {"w": PlusProduct(base, torch.ones(270, 1), torch.ones(1, 32))})


def test_renaming_linking_and_replacing_a_file_do_no_harm(weights, tmp_path):
    source = read_weight_file(weights)["transformer.wte.weight"]
    before = source.read()
    (tmp_path / "link").hardlink_to(weights)
    weights.rename(tmp_path / "moved").chmod(0o400)
    weights.write_bytes(b"another")
    assert torch.equal(source.read(), before) and torch.equal(source.gather([3]), before[3:4])


@pytest.mark.parametrize("callers_own", [False, True])
def test_a_bus_error_would_be_reported_only_during_a_call(monkeypatch, callers_own):
    outputs = ["the caller's"] * callers_own  # pytest's own handler must stay in place
    monkeypatch.setattr(faulthandler, "is_enabled", lambda: bool(outputs))
    guard = patches.forbidden("the caller's handler was changed")
    monkeypatch.setattr(faulthandler, "enable", guard if callers_own else lambda file, **_: outputs.append(file))
    monkeypatch.setattr(faulthandler, "disable", guard if callers_own else outputs.clear)
    with process_settings():
        with process_settings():
            pass
        assert outputs == ["the caller's" if callers_own else 2]
    assert outputs == ["the caller's"] * callers_own


def test_a_paused_stream_can_be_closed_after_torch_is_torn_down(weights, monkeypatch):
    stream = shardwise.load(weights.parent, device="cpu").stream("Hi", min_new_tokens=20, max_new_tokens=20)
    next(stream)
    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    with patches.optional():  # the point is that nothing needs it
        monkeypatch.setattr(torch, "OutOfMemoryError", None)  # as at the interpreter's exit
    del stream
    assert unraisable == []


@contextmanager
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_looking_up_many_rows_keeps_few_files_open(tmp_path):
    table, new = torch.randn(1000, 4), torch.randn(3, 4)
    save_file({"table": table}, tmp_path / "table")
    stored, indices = read_weight_file(tmp_path / "table")["table"], [1001, *range(1000), 1000]
    with few_descriptors():
        grown = WithRows(stored, range(999, 999 + len(new)), new, torch.float32).gather(indices)
        part = stored.part(100, 1000).gather(range(900))
    assert torch.equal(grown, torch.cat([table[:999], new])[indices]) and torch.equal(part, table[100:])
