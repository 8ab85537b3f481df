"""A forecast measures the speed of the model's own format, on a matrix that holds none of its weights."""

import math
import pickle

import pytest
import torch

import shardwise
from shardwise.kernels.linear import linear
from shardwise.kernels.matrix import format_of
from shardwise.machine.rates import TYPICAL, MeasuredRates
from shardwise.model.quantise import quantised_part
from shardwise.planning.facts import packed_sample
from tests.formats.quantised.test_reading import sources_in
from tests.support.formats import FORMATS


@pytest.mark.parametrize("name", [*FORMATS, "mxfp4"])
def test_the_sample_has_the_models_format_and_is_not_pickled(published, name):
    packed, plain = published(name)
    sources = sources_in(packed).values()
    real, sample = next(filter(None, map(quantised_part, sources))), packed_sample(sources)
    assert packed_sample(sources_in(plain).values()) is None
    if not real.is_operand:
        assert sample is None
        return
    matrix = sample.matrix
    assert pickle.loads(pickle.dumps(sample)) is None
    assert format_of(matrix) == format_of(next(real.operands(lambda tile: tile))[1])
    assert linear(torch.ones(3, sample.shape[1]), matrix).shape == (3, sample.shape[0])


@pytest.mark.parametrize(
    ("job", "slow", "share"),
    [
        ({"max_length": 33, "max_new_tokens": 32}, "unpacking", 32),
        ({"max_length": 33, "max_new_tokens": 1}, "packed products", 2 * 31),
        ({"task": "train", "lora_rank": 2, "max_length": 32, "batch_size": 1}, "packed products", 2 * 31),
    ],
)
def test_decoding_prompts_and_only_trainings_forward_take_the_formats_rates(published, monkeypatch, job, slow, share):
    """At one number a second for the `slow` rate, the time counts how often each packed number is charged."""
    packed, _ = published("awq")
    numbers = sum(math.prod(each.shape) for each in sources_in(packed).values() if each.packed_bytes)
    monkeypatch.setattr(MeasuredRates, "of", lambda _, used: 1 if used.kind == slow else TYPICAL.of(used))
    assert shardwise.plan(packed, device="cpu", **job).seconds == pytest.approx(share * numbers, rel=0.05)
