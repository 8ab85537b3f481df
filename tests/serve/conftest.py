import pytest

import shardwise
from tests.support.serving import chat_model, serving


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as client:
        yield client


@pytest.fixture(scope="module")
def lm(folder):
    with shardwise.load(folder) as model:
        yield model
