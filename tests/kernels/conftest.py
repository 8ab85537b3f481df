import os
from collections import Counter, defaultdict
from contextlib import ExitStack

import pytest

from shardwise.kernels import library
from shardwise.kernels.matrix import Stored
from tests.kernels import builds
from tests.kernels.emulated import emulating
from tests.support import patches

FOLDER = os.environ.get(builds.FOLDER)
CALLS = defaultdict(Counter)
"""For each build of `make check-kernels`, its calls by kernel and format."""


def _forget_library():
    library.variant.cache_clear()
    library._open.cache_clear()


@pytest.fixture(params=builds.BUILDS if FOLDER else ["avx512", "avx2", "baseline", "off"], scope="module")
def variant(request):
    build, name = request.param, request.param.rpartition("-")[2]
    if name != "off" and name not in library.usable_variants() and "emulated" not in build:
        pytest.skip("this build is absent, or this CPU cannot run it")
    with ExitStack() as stack:
        stack.callback(_forget_library)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SHARDWISE_KERNELS", name)
        if "emulated" in build:
            patch.setattr(library, "_runnable_variants", lambda: [name, "baseline"])
        if "aarch64" in build:
            stack.enter_context(emulating(builds.emulator_of(FOLDER, build), patch))
        elif FOLDER:
            patch.setattr(library, "_file", lambda _: builds.library_of(FOLDER, build))
        if FOLDER:
            _count_calls(CALLS[build], patch)
        patches.forget()  # these serve the whole module, and `make check-kernels` counts their calls itself
        _forget_library()
        yield name


def _count_calls(counts, patch):
    def counted(call, make=library.KernelCall.__call__):
        for each in (call, *vars(call).get("calls", ())):
            formats = [argument.format for argument in each._arguments if isinstance(argument, Stored)]
            counts[each.name, *formats] += 1
        make(call)

    patch.setattr(library.KernelCall, "__call__", counted)


def _never_called(counts):
    kernels, formats = {key[0] for key in counts}, {each for key in counts for each in key[1:]}
    every_format = set(library.formats_of("baseline"))
    return (library._SIGNATURES.keys() - {"use_thread_pool", "cache_buffers"} - kernels) | (every_format - formats)


def pytest_sessionfinish(session):
    if not session.config.option.keyword and any(map(_never_called, CALLS.values())):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for build, counts in CALLS.items():
        missed = _never_called(counts)
        verdict = f"never {sorted(map(str, missed))}" if missed else "with every kernel and format"
        terminalreporter.write_line(f"{build}: {counts.total()} calls, {verdict}")
