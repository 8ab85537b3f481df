"""A call leaves the caller's process as it found it."""

import csv
import ctypes
import os
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ShardwiseError
from shardwise.machine import allocator, host, process
from shardwise.sizes import KIB, MIB
from tests.support import models
from tests.support.processes import in_a_new_process

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


def plans(folder, scratch):
    shardwise.plan(folder, task="train", lora_rank=2, max_length=23)


def is_refused(folder, scratch):
    with suppress(ShardwiseError):
        shardwise.load(folder, max_memory={"cpu": "10MiB"})


def generates_and_keeps_the_model(folder, scratch):
    lm = shardwise.load(folder)
    lm.generate("Hi", do_sample=True, seed=1), lm.score([("a", "b")]), lm.perplexity("Some text")
    next(stream := lm.stream("Hi", min_new_tokens=9))
    return lm, stream


def trains(folder, scratch):
    (scratch / "rows.csv").write_text("text\nSome words\n")
    shardwise.train(model=folder, data=scratch / "rows.csv", output_dir=scratch / "run", lora_rank=2, dropout=0.1)


def evaluates(folder, scratch):
    from lm_eval.api.instance import Instance

    return shardwise.harness.ShardwiseLM(str(folder)).loglikelihood([Instance("loglikelihood", {}, ("a", "b"), 0)])


@pytest.mark.parametrize("call", [plans, is_refused, generates_and_keeps_the_model, trains, evaluates])
def test_every_borrowed_setting_comes_back(checkpoint, tmp_path, monkeypatch, call):
    import peft  # noqa: F401 (what an import changes is that library's affair)

    folder, threads, thresholds = checkpoint("gpt2"), [64], []
    shardwise.harness  # noqa: B018
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "_core_quotas", lambda: [1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(allocator, "_set_thresholds", lambda *sizes: thresholds.append(sizes))

    def settings():
        patched = nn.Module.register_parameter, nn.init.kaiming_uniform_, torch.get_default_dtype()
        return dict(os.environ), torch.get_rng_state().tolist(), csv.field_size_limit(), threads[-1], patched

    before = settings()
    _still_open = call(folder, tmp_path)
    assert settings() == before
    assert 1 in threads
    assert (thresholds[0], thresholds[-1]) == ((128 * KIB, MIB), (32 * MIB, 64 * MIB))


def assert_malloc_maps_only_while_asked():
    libc = ctypes.CDLL(None)

    class Info(ctypes.Structure):
        _fields_ = [(f"field_{at}", ctypes.c_size_t) for at in range(10)]

    def is_mapped():
        libc.mallinfo2.restype = Info
        before, held = libc.mallinfo2().field_3, []  # the number of mapped blocks
        most = libc.mallinfo2().field_8 // (30 * MIB) + 4  # more than the heap's own free room holds
        while libc.mallinfo2().field_3 <= before and len(held) < most:
            held.append(torch.empty(30 * MIB, dtype=torch.uint8))
        return libc.mallinfo2().field_3 > before

    with process.process_settings():
        with process.process_settings():
            pass
        assert is_mapped()
    assert not is_mapped()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "200000"
    with process.process_settings(release_freed=False):
        assert not is_mapped()
    assert is_mapped()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_malloc_keeps_freed_memory_again_once_the_last_call_ends():
    """In this process, an earlier test's garbage could be unmapped meanwhile, or its heap have room for all blocks."""
    in_a_new_process(assert_malloc_maps_only_while_asked)


def test_unseeded_sampling_follows_and_advances_torchs_generator(checkpoint):
    lm, texts = shardwise.load(checkpoint("gpt2")), []
    for _ in range(2):
        torch.manual_seed(0)
        texts += [lm.generate("Hi", do_sample=True)[0][0].token_ids for _ in range(2)]
    assert texts[:2] == texts[2:] and texts[0] != texts[1]


def test_a_layer_that_another_thread_makes_during_a_load_is_real(checkpoint, monkeypatch):
    folder, model_class, layers = checkpoint("gpt2"), type(models.build("gpt2")), []

    def make_layer():
        torch.manual_seed(0)
        layers.append(nn.Linear(3, 3))

    def post_init(model, real=model_class.post_init):
        (thread := threading.Thread(target=make_layer)).start()
        thread.join()
        real(model)

    make_layer()
    monkeypatch.setattr(model_class, "post_init", post_init)
    shardwise.load(folder)
    assert len(layers) > 1
    assert all(torch.equal(layer.weight, layers[0].weight) for layer in layers)


def test_the_callers_torch_modes_do_not_reach_a_call(checkpoint, tmp_path):
    def results(name):
        job = {"model": checkpoint("gpt2"), "data": [{"text": "Some words"}], "lora_rank": 2, "dtype": "float32"}
        run = shardwise.train(**job, output_dir=tmp_path / name)
        score = shardwise.load(run.output_dir, dtype="float32").score([("a", "bcd")])[0].logprob
        return run.metrics[0]["loss"], score, (run.output_dir / "adapter/adapter_model.safetensors").read_bytes()

    expected = results("plain")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode(), torch.device("meta"):
            assert results("odd") == expected
            assert (torch.is_autocast_enabled("cpu"), torch.get_default_dtype()) == (True, torch.bfloat16)
    finally:
        torch.set_default_dtype(torch.float32)
