"""Freed tensors' pages are reused without raising the peak, and torch has its own allocator back afterwards."""

import platform
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch

import shardwise
from shardwise.kernels.buffer_cache import reusing_buffers
from shardwise.kernels.library import variant
from shardwise.machine.allocator import tune_allocator
from shardwise.planning import search
from shardwise.runtime import trainer
from shardwise.sizes import MIB
from tests.support import models, oracle
from tests.support.processes import in_a_new_process

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or not variant(), reason="needs glibc and kernels")
PAGES = MIB // resource.getpagesize()


def filled(mebibytes, value=1):
    return torch.full((int(mebibytes * MIB),), value, dtype=torch.uint8)


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def faults_of_fifty_tensors():
    before = faults()
    for _ in range(50):
        filled(1)
    return (faults() - before) / PAGES


def faults_inside_and_after():
    tune_allocator(release_freed=True)
    with reusing_buffers():
        with reusing_buffers():
            nested = faults_of_fifty_tensors()
        inside, survivor = faults_of_fifty_tensors(), filled(1, 7)
    return nested, inside, faults_of_fifty_tensors(), survivor.unique().tolist()


def test_pages_are_faulted_in_once_inside_the_block_and_each_time_after_it():
    nested, inside, after, survivor = in_a_new_process(faults_inside_and_after)
    assert nested < 3
    assert inside < 1
    assert after >= 50
    assert survivor == [7]


def growth_with_changing_sizes():
    """Returns the most that was live, the most that the process grew, and what was left at the end, in MiB."""
    tune_allocator(release_freed=True)
    draw, process, live, most_live, grown = random.Random(0), psutil.Process(), [], 0, 0
    filled(8)
    start = process.memory_info().rss
    with reusing_buffers():
        for _ in range(200):
            if len(live) == 4:
                del live[draw.randrange(4)]
            live.append(filled(draw.randint(1, 24) / 2))
            most_live = max(most_live, sum(each.nbytes for each in live))
            grown = max(grown, process.memory_info().rss - start)
        live.clear()
    return most_live / MIB, grown / MIB, (process.memory_info().rss - start) / MIB


def test_what_is_kept_never_raises_the_peak_and_is_freed_at_the_end():
    most_live, grown, left = in_a_new_process(growth_with_changing_sizes)
    assert grown == pytest.approx(most_live, abs=2)
    assert left < 2


def test_threads_never_share_a_buffer():
    def own_values_are_kept(value):
        with reusing_buffers():
            return all(filled(0.25, value).eq(value).all() for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(own_values_are_kept, range(8)))


def test_a_tensor_that_cannot_be_allocated_raises_as_usual():
    with reusing_buffers():
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(1 << 60, dtype=torch.uint8)
        assert filled(1).all()


def faults_of_second_steps(job, scratch):
    """Trains with the cache and without, in a budget that leaves malloc no room to keep freed pages."""
    found = []
    for name, memory in (("with", reusing_buffers), ("without", nullcontext)):
        counts = []
        with mock.patch.object(search, "HEAP_MARGIN", 1 << 50), mock.patch.object(trainer, "reusing_buffers", memory):
            count = [lambda _, counts=counts: counts.append(faults())]
            run = shardwise.train(**job, output_dir=scratch / name, callbacks=count)
        found.append((counts[1] - counts[0], [line["loss"] for line in run.metrics]))
    return found


@pytest.mark.steps_only
def test_training_in_a_tight_budget_takes_few_faults_and_learns_the_same(tmp_path):
    folder = models.save(models.build("llama", intermediate_size=1024), tmp_path / "model")
    job = {"model": folder, "data": oracle.uneven_examples(False, [60] * 8), "device": "cpu", "batch_size": 8}
    job |= {"max_steps": 2, "micro_batch_tokens": 120, "gradient_checkpointing": "on", "save_steps": 0}
    (few, losses), (many, expected) = in_a_new_process(faults_of_second_steps, job, tmp_path)
    assert few < many / 5
    assert losses == expected
