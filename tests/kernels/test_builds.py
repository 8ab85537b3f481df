"""Which build is used."""

import shutil
import subprocess
from pathlib import Path

import pytest

from shardwise import ShardwiseError
from shardwise.kernels import library


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.delenv("SHARDWISE_KERNELS", raising=False)
    return library.variant.__wrapped__


def test_a_build_that_failed_is_named(choose, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(library, "_file", lambda name: tmp_path / name)
    assert choose() is None
    assert "build of the C kernels failed" in caplog.text
    caplog.clear()
    monkeypatch.setenv("SHARDWISE_KERNELS", "off")
    assert choose() is None and not caplog.text


def test_an_unknown_build_is_refused(choose, monkeypatch):
    monkeypatch.setenv("SHARDWISE_KERNELS", "avx3")
    with pytest.raises(ShardwiseError, match=r"'avx3'.*baseline, off"):
        choose()


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_accepts_the_sources():
    sources = Path(library.__file__).with_name("csrc").glob("*.c")
    subprocess.run(["clang", "-fsyntax-only", "-Wno-psabi", *sources], check=True)


def test_a_build_that_lacks_a_kernel_is_named(monkeypatch):
    monkeypatch.setitem(library._SIGNATURES, "newer_kernel", (0, 0, 0))
    with pytest.raises(ShardwiseError, match="left from another version"):
        library._open.__wrapped__("baseline")
