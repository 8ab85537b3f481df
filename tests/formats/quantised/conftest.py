from functools import partial

import pytest

from tests.support import formats


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folders of a checkpoint in one of `formats.FORMATS`, and of its weights dequantised."""
    return partial(formats.published, tmp_path_factory.mktemp("formats"))
