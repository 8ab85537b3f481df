"""A forecast measures the speed of the model's own format, on a matrix that holds none of its weights."""

import pickle

import pytest
import torch

from shardwise.kernels.linear import linear
from shardwise.kernels.matrix import format_of
from shardwise.model.quantise import quantised_part
from shardwise.planning.packed_sample import packed_sample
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
