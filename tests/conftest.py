import functools
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

os.environ.setdefault("USE_HUB_KERNELS", "NO")
os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")  # or bitsandbytes compiles its CPU code for each new shape
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # spinning threads of several workers would starve each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

pytest.register_assert_rewrite("tests.support")

import torch

from shardwise.cli.main import run
from tests.support import models, patches, remembering, steps_only
from tests.support.covering import mark_the_rest_slow
from tests.support.processes import PRELOADED
from tests.support.ranks import standing_ranks


def pytest_configure(config):
    # With fewer cores than processes, gloo's polling thread would preempt the thread whose lock it then spins on.
    # Batch threads do not preempt, which makes a collective four times cheaper. Child processes inherit the policy.
    with suppress(AttributeError, PermissionError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if not config.option.markexpr.startswith("gpu"):  # the other tests expect a machine without one
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported, which a CUDA build of torch does.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="shardwise-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ[remembering.FOLDER] = folder.name


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU need not have the libraries that only the other tests import."""
    is_test = collection_path.match("test_*.py")
    return (
        is_test and config.option.markexpr.startswith("gpu") and "mark.gpu" not in collection_path.read_text()
    ) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs all of a group, so what its tests share is made once.

    The ranks' group is the longest and starts first. Files that use no model are quick, and fill the gaps at the end.
    """
    with_models = {item.path for item in items if {"checkpoint", "simulator", "command"} & {*item.fixturenames}}

    def group(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if {"two", "three"} & {*item.fixturenames, str(parameters.get("ranks"))}:
            return 0, "ranks"
        if item.path.name == "test_matrix.py":
            return 2, parameters["family"]
        return 1 if item.path in with_models else 3, item.module.__name__

    mark_the_rest_slow(items)
    items.sort(key=lambda item: group(item)[0])
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)[1]))


def pytest_collection_finish():
    patches.install()
    steps_only.install()
    remembering.install()


def pytest_runtest_setup(item):
    remembering.freeze_imports()
    steps_only.turn(item.get_closest_marker("steps_only") is not None)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and -m gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    result = yield
    patches.assert_all_used()
    return result


def pytest_runtest_teardown():
    patches.forget()


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    @functools.cache
    def folder(name, shallow=False):
        return models.save(
            models.build(name, **models.two_blocks(name) if shallow else {}), tmp_path_factory.mktemp(name)
        )

    return folder


@pytest.fixture(scope="module")
def checkpoint(saved_models, request):
    """The folder of a tiny model, by its name in `models`. Tests must not change it.

    In a file that is marked `shallow`, it has two blocks unless it is asked for with `shallow=False`.
    """
    return functools.partial(saved_models, shallow=request.node.get_closest_marker("shallow") is not None)


@pytest.fixture(scope="session")
def simulator():
    """Runs a function of a test module in a process that has simulated accelerators."""
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the simulated devices need torch 2.13")
    from tests.support.simulated import backend

    with ProcessPoolExecutor(1, PRELOADED, backend.install) as pool:
        yield lambda *call: patches.adopt(*pool.submit(patches.observed, *call).result())


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    """Calls a function on two ranks."""
    with standing_ranks(2, tmp_path_factory.mktemp("ranks")) as call:
        yield call


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    with standing_ranks(3, tmp_path_factory.mktemp("ranks")) as call:
        yield call


@pytest.fixture
def command(capfd):
    """Runs the command in this process, and gives its status, standard output and standard error."""

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return call
