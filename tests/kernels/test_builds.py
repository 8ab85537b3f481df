"""Which build is used, and the kernels that a build exports but seldom chooses."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from shardwise import ShardwiseError
from shardwise.formats.bitsandbytes.matrix import FourBits
from shardwise.kernels import library
from shardwise.kernels.linear import _c_linear
from shardwise.kernels.matrix import PLAIN_DTYPES
from tests.support.packed import KINDS, random_bytes, random_packed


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


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*PLAIN_DTYPES, "four bits", *KINDS], ids=str)
def test_each_product_kernel_reads_each_format(variant, kind):
    if variant == "off":
        pytest.skip("torch has no kernels to choose among")
    torch.manual_seed(0)
    if kind in PLAIN_DTYPES:
        weight, kernels = torch.randn(19, 512).to(kind), ["few_rows", "some_rows"]
    else:
        kernels = ["packed_rows", "some_rows", "rough_rows"]
        if kind == "four bits":  # in blocks of 128, which `rough_rows` does not round
            weight = FourBits(random_bytes(19 * 256), torch.randn(16), torch.rand(19 * 4), 128, (19, 512))
        else:
            weight = random_packed(kind, 19, 512)
    numbers = weight.float() if kind in PLAIN_DTYPES else weight.torch_widened()
    for kernel in kernels:
        for rows in (1, 3, 20):
            x, bias = torch.randn(rows, 512), torch.randn(19)
            error = _c_linear(x, weight, bias, kernel) - (x.double() @ numbers.double().T + bias)
            assert (error.abs() <= 1e-6 * (x.abs() @ numbers.abs().T + 1)).all(), (kernel, rows)
