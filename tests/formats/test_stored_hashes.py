"""Runs and jobs store hashes of their model, so each kind of source must go on giving the same ones."""

import math

import pytest
import torch

from shardwise import migrations
from shardwise.formats.bitsandbytes.source import Quantising, Scheme
from shardwise.formats.gguf.source import GgufTensor, PermutedColumns
from shardwise.formats.integers.methods import Awq, Gptq
from shardwise.model.identity import digest_of
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Stacked, concatenated_experts, interleaved_experts
from shardwise.weights.sources import MemoryTensor


def numbers(*shape, dtype=torch.float32):
    """Small whole numbers, with which every machine's arithmetic is exact."""
    return (torch.arange(math.prod(shape)) ** 2 % 61).view(shape).to(dtype)


def stored(*shape, dtype=torch.float32):
    return MemoryTensor(numbers(*shape, dtype=dtype))


def integers(method, *codes):
    parts = {"m.qweight": stored(*codes, dtype=torch.int32), "m.qzeros": stored(2, 2, dtype=torch.int32)}
    return method({"bits": 4, "group_size": 32}).read("m.weight", parts | {"m.scales": stored(2, 16)})


def gguf(rows, kind):
    return GgufTensor(rows.shape, rows, kind).source(torch.arange(16).flip(0))


SOURCES = {
    "plain": lambda: stored(16, 64),
    "transposed": lambda: stored(16, 64).transposed(),
    "stacked": lambda: interleaved_experts(concatenated_experts([Stacked([stored(8, 64)] * 2)] * 2)),
    "adapted": lambda: PlusProduct(stored(16, 64), numbers(16, 2), numbers(2, 64)),
    "quantised": lambda: Quantising(stored(16, 64), Scheme("nf4")).transposed(),
    "gptq": lambda: integers(Gptq, 8, 16),
    "awq": lambda: integers(Awq, 64, 2),
    "gguf floats": lambda: gguf(stored(16, 64, dtype=torch.float16), "F16"),
    "gguf blocks": lambda: gguf(stored(16, 68, dtype=torch.uint8), "Q8_0"),
    "gguf columns": lambda: PermutedColumns(stored(16, 64), torch.arange(64).flip(0)),
}
# How each begins: today's digest, and the hashes of release 0.1's runs and jobs.
HASHES = {
    "plain": "d1a0c5fa ea4f95ea 6cac970d",
    "transposed": "6b4fefa8 d8f904c0 c5d29739",
    "stacked": "70903b84 2fa601fd efa533a3",
    "adapted": "5c103f45 f6adac93 298c18be",
    "quantised": "3bbdab67 303e1479 2cf37a15",
    "gptq": "0a0facea ad3f6e54 06ef39f0",
    "awq": "58c3a22a 4f44f93b 87abded4",
    "gguf floats": "c9f33b8b f6adac93 4b5a954a",
    "gguf blocks": "31cf6656 f6adac93 0f855583",
    "gguf columns": "d1a0c5fa f6adac93 99448dce",
}


def hashes_of(source):
    earlier = (each({"weight": source}) for each in (migrations._run_weights_hash, migrations._job_weights_hash))
    return " ".join(each[:8] for each in (digest_of(source, 4).hex(), *earlier))


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_keeps_its_hashes(kind):
    assert hashes_of(SOURCES[kind]()) == HASHES[kind]
