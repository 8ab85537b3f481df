import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # spinning threads of several workers would starve each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from shardwise.cli.main import run
from tests.support import models, remembering


def pytest_configure(config):
    if not config.option.markexpr.startswith("gpu"):  # the other tests expect a machine without one
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    remembering.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and -m gpu")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model, by its name in `models`. Tests must not change it."""

    @functools.cache
    def folder(name):
        return models.save(models.build(name), tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture(scope="session")
def simulator():
    """Runs a function of a test module in a process that has simulated accelerators."""
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the simulated devices need torch 2.13")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, importlib.import_module, ("tests.support.simulated",)) as pool:
        pool.submit(remembering.install).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def command(capfd):
    """Runs the command in this process, and gives its status, standard output and standard error."""

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return call
