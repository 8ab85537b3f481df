"""Capped and scaled logits, attention sinks, latent attention and hybrids, against plain transformers."""

import pytest

from tests import test_matrix as matrix
from tests.support import models

CURRENT = [*models.VARIANTS, *models.HYBRIDS]


@pytest.mark.parametrize("task", matrix.TASKS)
@pytest.mark.parametrize("layout", ["resident", "disk"])
@pytest.mark.parametrize("family", CURRENT)
@pytest.mark.covering
def test_on_the_host(checkpoint, family, layout, task, tmp_path):
    matrix.assert_cell_matches(task, checkpoint(family), layout, tmp_path)


@pytest.mark.parametrize("task", matrix.TASKS)
@pytest.mark.parametrize("layout", ["split", "mixed"])
@pytest.mark.parametrize("family", CURRENT)
@pytest.mark.slow
def test_on_simulated_devices(simulator, checkpoint, family, layout, task, tmp_path):
    simulator(matrix.assert_cell_matches, task, checkpoint(family), layout, tmp_path, "sim:0", "sim:1")
